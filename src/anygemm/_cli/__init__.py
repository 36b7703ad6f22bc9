"""The anygemm command."""

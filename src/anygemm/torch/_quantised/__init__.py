"""Layers whose weights are quantised for good."""

"""Runs linear layers, alone or in fused chains."""

"""Quantised weights: one model of their values, and the ways into it, on the host or on a GPU."""

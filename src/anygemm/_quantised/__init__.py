"""Quantised weights on the host: one model of their values, and the ways into it."""

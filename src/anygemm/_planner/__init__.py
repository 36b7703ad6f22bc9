"""Chooses an algorithm for a problem and lays out the steps that run it."""

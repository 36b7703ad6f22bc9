"""Chooses a variant and its grid for a problem, from a model of the time that each takes."""

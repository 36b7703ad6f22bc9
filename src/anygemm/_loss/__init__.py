"""`linear_cross_entropy`, written once for every kind of array."""

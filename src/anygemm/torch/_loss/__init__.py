"""`linear_cross_entropy` on tensors."""

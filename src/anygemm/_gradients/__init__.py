"""The one gradient rule, which serves PyTorch, JAX, fused layers and `linear_backward`."""

"""The kernel's CUDA source, and the variants of it that are compiled."""

"""The blocked product: its loop nest, packing and micro-kernels, and the choice of their sizes."""

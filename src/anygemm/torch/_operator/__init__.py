"""A call as one opaque PyTorch operator, and the shapes of its results."""

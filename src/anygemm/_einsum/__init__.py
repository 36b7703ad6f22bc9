"""`einsum` and `tensordot`, as calls of `matmul` and maps on views of their operands."""

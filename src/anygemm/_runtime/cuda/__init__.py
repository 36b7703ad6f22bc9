"""What the GPU engines share. Importing it loads no CUDA library."""

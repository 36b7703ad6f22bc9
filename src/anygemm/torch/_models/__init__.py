"""What `accelerate` puts into a model, and what it reports of one."""

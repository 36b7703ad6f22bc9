"""The public functions: validation, and the cache that makes a warm call cheap."""

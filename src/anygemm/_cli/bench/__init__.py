"""`anygemm bench`: races the public call against the libraries that are installed."""

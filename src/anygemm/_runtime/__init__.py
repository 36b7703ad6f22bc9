"""What engines need from the machine: compilers, caches, threads and drivers."""

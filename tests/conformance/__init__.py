"""One suite for every algorithm of every engine, on every kind of array."""

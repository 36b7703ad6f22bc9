"""The experts of a mixture, in two grouped products."""

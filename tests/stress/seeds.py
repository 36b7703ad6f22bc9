"""What is known of a seed without loading NumPy or the library."""


def is_quantised(seed):
    return seed % 5 == 2

"""Types, graphs and problems: no I/O, and no dependency but NumPy."""

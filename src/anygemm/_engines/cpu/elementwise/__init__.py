"""What follows a product, or runs without one: epilogues, maps and reductions."""

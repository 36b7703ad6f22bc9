"""Products with few rows or a small output, which the blocked kernel would serve badly."""

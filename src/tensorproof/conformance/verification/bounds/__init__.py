"""A bound for each element of a torch function's results, derived from its own ops."""

"""Random calls of each op."""

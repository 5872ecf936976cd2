"""A run's JSON, the forms that are drawn from it, and the comparison of two."""

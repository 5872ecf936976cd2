"""`check`: a function against the contract of one of our ops."""

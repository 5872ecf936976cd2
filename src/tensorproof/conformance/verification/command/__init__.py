"""`tensorproof verify`: a kernel and its reference, read from files and judged in a worker."""

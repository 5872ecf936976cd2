"""Cells as a user's own pytest tests."""

from tensorproof.conformance.testing.matrix import matrix_tests
from tensorproof.conformance.testing.results import cell_tests

__all__ = ["cell_tests", "matrix_tests"]

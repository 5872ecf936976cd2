"""Saved runs of the benchmark, and what changed between two."""

"""Timing two functions side by side, and comparing two saved runs of the benchmark."""

from tensorproof.bench.functions.comparison import Comparison, DisagreementError, compare
from tensorproof.bench.runs.changes import RunDiff, diff

__all__ = ["Comparison", "DisagreementError", "RunDiff", "compare", "diff"]

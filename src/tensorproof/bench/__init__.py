"""Timing beside a peer, and comparing saved runs."""

from tensorproof.bench.runs.changes import RunDiff, diff

__all__ = ["RunDiff", "diff"]

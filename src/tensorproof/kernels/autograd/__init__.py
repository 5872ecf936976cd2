"""Reverse-mode differentiation: how an op declares its gradient, the tape, and the transforms."""

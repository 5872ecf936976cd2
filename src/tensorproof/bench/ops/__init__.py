"""Ops, timed beside PyTorch and against the ceilings of the device."""

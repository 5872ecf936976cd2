"""One native kernel for a group of a recording's ops, with no compiler at run time."""

from tensorproof.backends.cpu.fusion.fuser import CpuFuser

__all__ = ["CpuFuser"]

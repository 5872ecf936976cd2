"""The `cpu` device: NumPy arrays, and our own C++ kernels.

`planners/` turns each call into a program of the kernels in `native/`. `cpu:avx2` and the like
force one instruction set.
"""

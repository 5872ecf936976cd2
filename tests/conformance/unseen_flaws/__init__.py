"""Flawed kernels, written from docs/ops/contract.md and api.md without sight of the cases.

Each module has one parametrised NumPy kernel. `SOUND` keeps the contract, each function in `FLAWED`
makes one slip of the sort that tiled GPU kernels make, and `WITNESSES` gives for each slip a
function that returns `(arrays, attributes)` on which it shows.
"""

"""Reductions and scans as trees, in the operand's own dtype, as on a GPU.

Triton's interpreter goes through the elements one by one, or lets NumPy add in a wider dtype.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from tensorproof.conformance.verification.verify.interpreter.builder import Array, Builder

_STANDARD: dict[str, np.ufunc] = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}


class NotScalar(Exception):
    """A branch on a whole block."""


class Tree:
    """`combine` is the kernel's function, and `run` the same, ready to be called."""

    def __init__(
        self, builder: Builder, operands: Any, combine: Any, run: Callable[..., Any]
    ) -> None:
        self._builder, self._run = builder, run
        self._is_single = isinstance(operands, tl.tensor)
        self._operands = [operands] if self._is_single else list(operands)
        is_standard = combine.fn.__module__ == tl.standard.__name__
        self._ufunc = _STANDARD.get(combine.fn.__name__) if is_standard else None

    def reduce(self, axis: int | None, keep_dims: bool) -> Any:
        parts = [operand.handle.data for operand in self._operands]
        rank = parts[0].ndim
        parts = [p.ravel() if axis is None else np.moveaxis(p, axis, 0) for p in parts]
        if self._ufunc in (np.fmax, np.fmin):  # which round nothing
            parts = [self._ufunc.reduce(parts[0], keepdims=True, axis=0)]
        while len(parts[0]) > 1:
            parts = self._combined([p[0::2] for p in parts], [p[1::2] for p in parts])
        if not keep_dims:
            return self._result([p.reshape(p.shape[1:]) for p in parts])
        return self._result(
            [p.reshape((1,) * rank) if axis is None else np.moveaxis(p, 0, axis) for p in parts]
        )

    def scan(self, axis: int, reverse: bool) -> Any:
        direction = -1 if reverse else 1
        parts = [np.moveaxis(o.handle.data, axis, 0)[::direction] for o in self._operands]
        step = 1
        while step < len(parts[0]):
            sums = self._combined([p[:-step] for p in parts], [p[step:] for p in parts])
            parts = [np.concatenate([p[:step], new]) for p, new in zip(parts, sums, strict=True)]
            step *= 2
        return self._result([np.moveaxis(p[::direction], 0, axis) for p in parts])

    def _combined(self, left: list[Array], right: list[Array]) -> list[Array]:
        if self._ufunc is not None:
            return [self._ufunc(left[0], right[0])]
        shape = left[0].shape
        # A block's size is a power of two.
        size, count = left[0].size, 1 << (left[0].size - 1).bit_length()
        flat = [np.resize(part, count) for part in (*left, *right)]
        try:
            found = self._call(flat, (count,))
        except NotScalar:
            each = [self._call([part[at : at + 1] for part in flat], ()) for at in range(size)]
            found = [np.concatenate(column) for column in zip(*each, strict=True)]
        return [part[:size].reshape(shape) for part in found]

    def _call(self, parts: list[Array], shape: tuple[int, ...]) -> list[Array]:
        dtypes = [operand.dtype for operand in self._operands] * 2
        given = (self._builder.tensor(p, d, shape) for p, d in zip(parts, dtypes, strict=True))
        returned = self._run(*given)
        results = [returned] if isinstance(returned, tl.tensor) else returned
        return [np.broadcast_to(result.handle.data, shape or (1,)) for result in results]

    def _result(self, parts: list[Array]) -> Any:
        tensors = tuple(
            self._builder.tensor(part.copy(), operand.dtype, part.shape)
            for part, operand in zip(parts, self._operands, strict=True)
        )
        return tensors[0] if self._is_single else tensors

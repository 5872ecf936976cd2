"""The back end's kernel table, and what its kernels share."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from tensorproof.backends.fences import Fences
from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import HostArray, cast_array
from tensorproof.kernels.dispatch import Call, Kernel, KernelTable
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.spec import Spec

TABLE = KernelTable()

active_fences: ContextVar[Fences | None] = ContextVar("active_fences", default=None)


def kernel(call: Call, compute: Callable[..., object], *widen_to: DType) -> Kernel:
    """A kernel that widens its leading operands, computes, and rounds once to a dense output."""
    widened = [(s, d) for s, d in zip(call.operands, widen_to, strict=False) if s.dtype is not d]

    def run(*arrays: HostArray) -> HostArray:
        wide = map(cast_array, arrays, widen_to)
        with np.errstate(all="ignore"):
            answer = np.asarray(compute(*wide, *arrays[len(widen_to) :]))
        return _as_output(cast_array(answer, call.output.dtype), call.output, arrays)

    return Kernel(
        f"numpy.{call.op}",
        run,
        notes=tuple(f"copies {spec} as {dtype}" for spec, dtype in widened),
        # An estimate: NumPy's steps each make an array about as large as the output.
        temporary_bytes=sum(s.size * d.itemsize for s, d in widened) + call.output.nbytes,
    )


def _as_output(answer: HostArray, spec: Spec, operands: tuple[HostArray, ...]) -> HostArray:
    fences = active_fences.get()
    if fences is not None:
        output = fences.allocate(spec.nbytes).view(spec.dtype.numpy).reshape(spec.shape)
        output[...] = answer.reshape(spec.shape)
        return output
    shared = answer.size == 0 or any(np.may_share_memory(answer, x) for x in operands)
    return np.array(answer, order="C", copy=shared or None).reshape(spec.shape)


def computed_in(dtype: DType) -> DType:
    """NumPy's 16-bit floats round at every step, or lack the function, so they widen first."""
    return dtypes.accumulator(dtype) if dtype.is_float else dtype

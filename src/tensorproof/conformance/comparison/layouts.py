"""A tensor's values in the same strides on another device, since they choose a kernel's path."""

from functools import reduce
from itertools import pairwise

import numpy as np

from tensorproof.conformance.contracts.common.dtypes import Array, name_of
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Permute,
    Slice,
    ViewStep,
    apply_step,
)
from tensorproof.conformance.matrix.actual import read, same_bits
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.kernels.errors import DeviceError
from tensorproof.kernels.spec import Spec, dense
from tensorproof.kernels.tensor import Tensor

_MOST_GAPS = 64
"""Past this many times the elements, as for one column of a wide matrix, the gaps are left out."""
_SMALL = 1 << 20


def laid_out(values: Array, spec: Spec) -> tuple[Array, list[ViewStep]]:
    """A dense base, and the views that make `values` of it in the strides of `spec`.

    Where no view of a dense base has those strides, only their order and signs are kept.
    """
    if spec.is_dense:
        return values, []
    order = sorted(range(spec.ndim), key=lambda axis: -abs(spec.strides[axis]) or -np.inf)
    moving = [axis for axis in order if spec.strides[axis]]
    strides = [abs(spec.strides[axis]) for axis in moving]
    extents, steps_by = dict.fromkeys(order, 1), dict.fromkeys(order, 1)
    extents |= {axis: spec.shape[axis] for axis in moving}
    if moving and strides[0] * spec.shape[moving[0]] <= max(_MOST_GAPS * spec.size, _SMALL):
        units = [*strides[:-1], 1]
        if all(outer % inner == 0 for outer, inner in pairwise(units)):
            spans = [strides[0] * spec.shape[moving[0]], *units[:-1]]
            wider = {axis: a // b for axis, a, b in zip(moving, spans, units, strict=True)}
            if wider[moving[-1]] > (spec.shape[moving[-1]] - 1) * strides[-1] and all(
                wider[axis] >= spec.shape[axis] for axis in moving
            ):
                extents, steps_by[moving[-1]] = extents | wider, strides[-1]

    steps: list[ViewStep] = []
    if order != sorted(order):
        steps.append(Permute(tuple(map(order.index, range(spec.ndim)))))
    for axis in moving:
        step, last = steps_by[axis], (spec.shape[axis] - 1) * steps_by[axis]
        if spec.strides[axis] < 0:
            steps.append(Slice(axis, last, None, -step))
        elif extents[axis] != spec.shape[axis]:
            steps.append(Slice(axis, 0, last + 1, step))
    base = np.zeros([extents[axis] for axis in order], values.dtype)
    distinct = values[tuple(slice(None if stride else 1) for stride in spec.strides)]
    reduce(apply_step, steps, base)[...] = distinct
    return base, steps + [Broadcast(spec.shape)] * (distinct.shape != spec.shape)


def uploaded(values: Array, device: str) -> Tensor:
    """A dense copy, by no op."""
    spec = dense(values.shape, as_dtype(name_of(values)), device)
    tensor = Tensor(spec, backend_for(device).from_numpy(values))
    back = read(tensor)
    if back.dtype != values.dtype or not same_bits(back, values):
        raise DeviceError(f"{device}'s from_numpy or to_numpy changes the values of a {spec}")
    return tensor


def copied_to(x: Tensor, device: str) -> Tensor:
    base, steps = laid_out(read(x), x._spec)
    return reduce(DeviceSubject(device).view, steps, uploaded(base, device))

"""Gradient clipping."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import TypeVar

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.dtypes import FLOATS, accumulator
from tensorproof.kernels.ops.scaling import smallest_normal
from tensorproof.nn import Module, Parameter, arguments
from tensorproof.nn.linear import as_dtype_of

Grads = TypeVar("Grads")
"""A tree of tensors."""


def float_leaves(user: str, grads: object) -> list[tp.Tensor]:
    with rules.errors_of(user):
        for leaf in (leaves := tp.tree.leaves(grads)):
            rules.require_dtype(rules.spec_of(leaf, "grads"), FLOATS, "grads")
        if not leaves:
            raise ValueError("there are no gradients")
    return leaves


def _refuse_parameters(user: str, grads: object) -> None:
    if any(isinstance(leaf, Parameter | Module | Iterator) for leaf in tp.tree.leaves(grads)):
        raise TypeError(
            f"{user}: takes the gradients that nn.value_and_grad gave, not the parameters, and "
            "returns the clipped ones"
        )


def _norm_in_parts(user: str, grads: object) -> tuple[tp.Tensor, tp.Tensor]:
    """The largest magnitude, and the norm in units of it. No square can then overflow or vanish."""
    leaves = float_leaves(user, grads)
    wide = tp.float64 if any(x.dtype is tp.float64 for x in leaves) else tp.float32
    flat = [as_dtype_of(x, wide).flatten() for x in leaves if x.size]
    least = tp.full((), smallest_normal(wide), wide, leaves[0].device)
    peak = reduce(tp.maximum, (tp.maximum(x.max(), -x.min()) for x in flat), least)
    unit = tp.where(tp.isfinite(peak), peak, 1)
    return unit, tp.sqrt(reduce(tp.add, (y @ y for y in (x / unit for x in flat)), least * 0))


def global_norm(grads: object) -> tp.Tensor:
    """The 2-norm of all the tensors in a tree together, as a 0-d tensor of float32 or wider."""
    unit, norm = _norm_in_parts("global_norm", grads)
    return unit * norm


def clip_grad_norm(grads: Grads, max_norm: float) -> tuple[Grads, tp.Tensor]:
    """The gradients, scaled together to a norm of at most `max_norm`, and their norm before."""
    _refuse_parameters("clip_grad_norm", grads)
    unit, norm = _norm_in_parts("clip_grad_norm", grads)
    if isinstance(max_norm, float) and max_norm == math.inf:  # the usual way to turn clipping off
        return grads, unit * norm
    max_norm = arguments.number("clip_grad_norm", "max_norm", max_norm)
    # In two factors, since the norm itself may be past the dtype's range, or its inverse below.
    root = tp.sqrt(unit)
    half = tp.minimum(tp.sqrt(max_norm / (norm + 1e-6 / unit)) / root, 1)

    def clipped(x: tp.Tensor) -> tp.Tensor:
        factor = as_dtype_of(half, wide := accumulator(x.dtype))
        return as_dtype_of(as_dtype_of(x, wide) * factor * factor, x.dtype)

    return tp.tree.map(clipped, grads), unit * norm


def clip_grad_value(grads: Grads, clip_value: float) -> Grads:
    """The gradients, with each element held between `-clip_value` and `clip_value`."""
    limit = arguments.number("clip_grad_value", "clip_value", clip_value)
    _refuse_parameters("clip_grad_value", grads)
    float_leaves("clip_grad_value", grads)
    clipped: Grads = tp.tree.map(lambda x: tp.clip(x, -limit, limit), grads)
    return clipped

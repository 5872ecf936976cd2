"""Products that take each row through its own experts' matrices, and read no others."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.autograd.rule import Forward, Pullbacks, gradient_of
from tensorproof.kernels.declare import composite
from tensorproof.kernels.dtypes import DType, DTypeLike
from tensorproof.kernels.op import OPS, Result, Rule, result
from tensorproof.kernels.ops import reductions
from tensorproof.kernels.ops.block_formats import FORMATS
from tensorproof.kernels.ops.blocks import block_select
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.creation import iota
from tensorproof.kernels.ops.expert_groups import Groups
from tensorproof.kernels.ops.indexing import index_select
from tensorproof.kernels.ops.layout import reshape
from tensorproof.kernels.ops.quantized import on_int8_levels, quantized_select, widest
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor

_STACK_ATTRIBUTES = ("num_experts", "accumulator")


def _check_routing(x: Spec, experts: Spec) -> None:
    rules.require_dtype(x, dtypes.FLOATS, "x")
    rules.require_dtype(experts, dtypes.INTEGERS, "experts")
    if x.ndim == 0 or x.shape[:-1] not in (experts.shape, experts.shape[:-1]):
        raise ValueError(
            f"for `experts` of [..., k], `x` is [..., K] or [..., k, K]; got {x} and {experts}"
        )


def _as_rows(x: Tensor) -> Tensor:
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _summed_to(rows: Tensor, x: Shape, experts: Shape) -> Tensor:
    """A row that several experts took gets the sum of their cotangents."""
    each = reshape(rows, (*experts, x[-1]))
    return each if each.shape == x else reductions.sum(each, -2)


def _product_dtype(x: Spec, weights: Spec, out_dtype: DTypeLike | None) -> DType:
    default = x.dtype if x.dtype is weights.dtype else widest(x.dtype, weights.dtype)
    return rules.choose_dtype(out_dtype, default, dtypes.FLOATS)


def _rule(x: Spec, weights: Spec, experts: Spec, out_dtype: DTypeLike | None) -> Result:
    _check_routing(x, experts)
    rules.require_dtype(weights, dtypes.FLOATS, "weights")
    if weights.ndim != 3 or weights.shape[2] != x.shape[-1]:
        raise ValueError(f"for rows of K, `weights` is [experts, N, K]; got {x} and {weights}")
    dtype = _product_dtype(x, weights, out_dtype)
    return result(
        x.like((*experts.shape, weights.shape[1]), dtype),
        accumulator=widest(x.dtype, weights.dtype, dtype),
    )


def _is_transposed(weights: Spec) -> bool:
    return 0 < abs(weights.strides[1]) < abs(weights.strides[2])


@composite(_rule, index="experts")
def expert_matmul(
    x: Tensor, weights: Tensor, experts: Tensor, out_dtype: DTypeLike | None = None
) -> Tensor:
    """`x[..., j, :] @ weights[experts[..., j]].T` for each `j`, as `[..., k, N]`.

    `weights` is `[E, N, K]` and `experts` is `[..., k]`. `x` is `[..., k, K]`, or `[..., K]` if a
    row's experts all take the same. The dtypes meet as in `matmul`.
    """
    count, width, _ = weights.shape

    def matrices_of(owners: Tensor) -> Tensor:
        if _is_transposed(weights._spec):  # They are copied as they lie.
            return index_select(weights.mT, owners)
        return index_select(weights, owners).mT

    dtype = _product_dtype(x._spec, weights._spec, out_dtype)
    y = Groups.of(experts, count).product(_as_rows(x), matrices_of, width, dtype)
    return reshape(y, (*experts.shape, width))


@gradient_of("expert_matmul")
def _gradient(
    forward: Forward, x: Tensor, weights: Tensor, experts: Tensor, out_dtype: object
) -> Pullbacks:
    wide, x_shape, stack = forward.call.attributes["accumulator"], x.shape, weights._spec

    def of_x(g: Tensor) -> Tensor:
        return _summed_to(expert_matmul(g, weights.mT, experts, wide), x_shape, experts.shape)

    return {
        "x": of_x,
        "weights": lambda g: expert_matmul_backward(g, x, experts, stack.shape[0], stack.dtype),
    }


def _backward_rule(
    gradient: Spec, x: Spec, experts: Spec, num_experts: int, out_dtype: DTypeLike | None
) -> Result:
    _check_routing(x, experts)
    rules.require_dtype(gradient, dtypes.FLOATS, "gradient")
    if gradient.ndim == 0 or gradient.shape[:-1] != experts.shape:
        raise ValueError(f"`gradient` needs a row for each of {experts}, got {gradient}")
    count, dtype = (
        rules.as_integer(num_experts, "num_experts"),
        _product_dtype(gradient, x, out_dtype),
    )
    return result(
        x.like(rules.as_shape((count, gradient.shape[-1], x.shape[-1])), dtype),
        accumulator=widest(gradient.dtype, x.dtype, dtype),
    )


@composite(_backward_rule, index="experts")
def expert_matmul_backward(
    gradient: Tensor,
    x: Tensor,
    experts: Tensor,
    num_experts: int,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """The gradient of `expert_matmul`'s weights. That of an expert that is not in use is 0."""
    dtype, groups = (
        _product_dtype(gradient._spec, x._spec, out_dtype),
        Groups.of(experts, int(num_experts)),
    )
    return groups.outer_products(_as_rows(gradient), _as_rows(x), int(num_experts), dtype)


def _stacked_rule(op: str, operands: int) -> Rule:
    """For the twin of `op`, whose matrix has this many operands, and is all the experts'."""

    def rule(x: Spec, experts: Spec, *others: Any) -> Result:
        _check_routing(x, experts)
        whole = OPS[op].rule(x, *others[:operands], *others[operands + 1 :])
        count, codes = rules.as_integer(others[operands], "num_experts"), others[0]
        if count < 1 or codes.shape[0] % count:
            raise ValueError(f"the rows of {codes} cannot be those of {count} equal experts")
        output = whole.outputs[0].like((*experts.shape, codes.shape[0] // count))
        return result(output, num_experts=count, **whole.attributes)

    return rule


class _Stack(NamedTuple):
    """Quantized matrices, one below the other."""

    select: Callable[[Tensor], Tensor]  # the weights of some rows
    rows: int
    num_experts: int

    def matrices(self, owners: Tensor) -> Tensor:
        width = self.rows // self.num_experts
        return self.select(owners[:, None] * width + iota(width, owners.device))

    def product(self, x: Tensor, experts: Tensor, dtype: DType) -> Tensor:
        width, groups = self.rows // self.num_experts, Groups.of(experts, self.num_experts)
        y = groups.product(_as_rows(x), lambda owners: self.matrices(owners).mT, width, dtype)
        return reshape(y, (*experts.shape, width))

    def pullbacks(self, x: Shape, experts: Tensor, dtype: DType) -> Pullbacks:
        """Rounding to `activation_bits` counts as exact, as it does in `quantized_matmul`."""

        def of_x(g: Tensor) -> Tensor:
            groups = Groups.of(experts, self.num_experts)
            rows = groups.product(_as_rows(g), self.matrices, x[-1], dtype)
            return _summed_to(rows, x, experts.shape)

        return {"x": of_x}


@composite(_stacked_rule("quantized_matmul", 3), index="experts")
def quantized_expert_matmul(
    x: Tensor,
    experts: Tensor,
    codes: Tensor,
    scales: Tensor,
    biases: Tensor | None = None,
    *,
    num_experts: int,
    bits: int,
    out_dtype: DTypeLike | None = None,
    activation_bits: int | None = None,
) -> Tensor:
    """`expert_matmul` for matrices that lie one below the other in one of `quantized_matmul`'s."""
    dtype = rules.choose_dtype(out_dtype, x.dtype)
    wide = widest(x.dtype, scales.dtype, dtype)
    x = cast(x, wide)
    if activation_bits is not None:
        x = on_int8_levels(x, x.shape[-1] // scales.shape[1] if scales.shape[1] else 1)
    select = partial(
        quantized_select, codes=codes, scales=scales, biases=biases, bits=bits, out_dtype=wide
    )
    return _Stack(select, codes.shape[0], int(num_experts)).product(x, experts, dtype)


@gradient_of("quantized_expert_matmul")
def _quantized_gradient(
    forward: Forward,
    x: Tensor,
    experts: Tensor,
    codes: Tensor,
    scales: Tensor,
    biases: Tensor | None,
    *options: object,
) -> Pullbacks:
    bits, count, wide = map(forward.call.attributes.__getitem__, ("bits", *_STACK_ATTRIBUTES))
    select = partial(
        quantized_select, codes=codes, scales=scales, biases=biases, bits=bits, out_dtype=wide
    )
    return _Stack(select, codes.shape[0], count).pullbacks(x.shape, experts, wide)


@composite(_stacked_rule("block_matmul", 2), index="experts")
def block_expert_matmul(
    x: Tensor,
    experts: Tensor,
    blocks: Tensor,
    scales: Tensor | None = None,
    *,
    num_experts: int,
    format: str,
    out_dtype: DTypeLike | None = None,
    activation_bits: int | None = None,
) -> Tensor:
    """`expert_matmul` for matrices that lie one below the other in one of `block_matmul`'s."""
    dtype = rules.choose_dtype(out_dtype, x.dtype)
    wide = widest(x.dtype, dtype)
    x = cast(x, wide)
    if activation_bits is not None:
        x = on_int8_levels(x, FORMATS[format].group)
    select = partial(block_select, blocks=blocks, scales=scales, format=format, out_dtype=wide)
    return _Stack(select, blocks.shape[0], int(num_experts)).product(x, experts, dtype)


@gradient_of("block_expert_matmul")
def _block_gradient(
    forward: Forward,
    x: Tensor,
    experts: Tensor,
    blocks: Tensor,
    scales: Tensor | None,
    *options: object,
) -> Pullbacks:
    format, count, wide = map(forward.call.attributes.__getitem__, ("format", *_STACK_ATTRIBUTES))
    select = partial(block_select, blocks=blocks, scales=scales, format=format, out_dtype=wide)
    return _Stack(select, blocks.shape[0], count).pullbacks(x.shape, experts, wide)

"""Fused ATen ops in terms of simpler ones, where PyTorch has no such form or ours suits better."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Decomposition = Callable[..., Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}


def _decomposes(*names: str) -> Callable[[Decomposition], Decomposition]:
    """A decomposition returns NotImplemented for arguments that leave nothing to take apart."""

    def register(decomposition: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(names, decomposition))
        return decomposition

    return register


def reduced_axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes) if x.dim() else 1


@_decomposes("mean")
def _mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    axes, dtype = reduced_axes(x, dim), dtype or x.dtype
    total = x.sum(axes, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / _count(x, axes)).to(dtype)


@_decomposes("var_mean")
def _var_mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    axes, wide = reduced_axes(x, dim), _widened(x)
    mean = wide.mean(axes, keepdim=True)
    centered = (wide - mean).abs() if x.is_complex() else wide - mean
    freedom = max(_count(x, axes) - (1 if correction is None else correction), 0)
    variance = (centered * centered).sum(axes, keepdim) / freedom
    return variance.to(x.dtype.to_real()), mean.reshape(variance.shape).to(x.dtype)


@_decomposes("var")
def _var(x: Tensor, dim: Sequence[int] | None = None, **options: Any) -> Tensor:
    variance: Tensor = aten.var_mean.correction(x, dim, **options)[0]
    return variance


@_decomposes("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not x.numel():
        return x.to(dtype or x.dtype, copy=True)
    wide = _widened(x)
    largest = wide.amax(dim, keepdim=True)
    is_masked = largest.isneginf()
    terms = (wide - largest.masked_fill(is_masked, 0)).exp()
    return (terms / terms.sum(dim, keepdim=True).masked_fill(is_masked, 1)).to(dtype or x.dtype)


@_decomposes("convolution")
def _convolution(image: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if bias is None:
        return NotImplemented
    result = aten.convolution.default(image, weight, None, *options)
    return result + bias.reshape(-1, *[1] * (result.dim() - 2))


def _added(bias: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


@_decomposes("addmm", "addmv", "baddbmm")
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(bias, a @ b, beta, alpha)


@_decomposes("addbmm")
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(bias, (a @ b).sum(0), beta, alpha)


@_decomposes("_trilinear")
def _trilinear(*args: Any) -> Tensor:
    factors = list(args[:3])
    for position, axes in enumerate(args[3:6]):
        for axis in sorted(axes):
            factors[position] = factors[position].unsqueeze(axis)
    total: Tensor = (factors[0] * factors[1] * factors[2]).sum(args[6])
    return total


@_decomposes("div")
def _div(a: Tensor, b: Tensor | float, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    return (a / b).floor() if rounding_mode == "floor" else (a / b).trunc()


@_decomposes("floor_divide")
def _floor_divide(a: Tensor, b: Tensor | float) -> Tensor:
    return (a / b).floor()


def _left_over(a: Tensor, b: Tensor | float, quotient: Tensor) -> Tensor:
    return torch.where(quotient == 0, a, a - quotient * b)  # `b` may be infinite.


@_decomposes("remainder")
def _remainder(a: Tensor, b: Tensor | float) -> Tensor:
    return _left_over(a, b, (a / b).floor())


@_decomposes("fmod")
def _fmod(a: Tensor, b: Tensor | float) -> Tensor:
    return _left_over(a, b, (a / b).trunc())


@_decomposes("round")
def _round(x: Tensor, *, decimals: int = 0) -> Any:
    return (x * 10.0**decimals).round() / 10.0**decimals if decimals else NotImplemented


@_decomposes("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)
    return norms


@_decomposes("_pdist_forward")
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    norms: Tensor = torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)
    return norms


@_decomposes("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """A scan by doubling, since one shift for a whole row could underflow its first elements."""
    length, step, total = x.shape[dim] if x.dim() else 1, 1, x.clone()
    while step < length:
        later = torch.logaddexp(*(total.narrow(dim, at, length - step) for at in (0, step)))
        total, step = torch.cat([total.narrow(dim, 0, step), later], dim), 2 * step
    return total


@_decomposes("hardshrink_backward", "softshrink_backward")
def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0, gradient)


@_decomposes("rrelu_with_noise")
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


@_decomposes("nan_to_num")
def _nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Any:
    """By default an infinity becomes the largest value of its own dtype, and not of float64."""
    if posinf is not None and neginf is not None:
        return NotImplemented
    info = torch.finfo(x.dtype)
    return x.nan_to_num(
        nan, info.max if posinf is None else posinf, info.min if neginf is None else neginf
    )


@_decomposes("fake_quantize_per_tensor_affine_cachemask")
def _fake_quantize(
    x: Tensor, scale: Tensor | float, zero: Tensor | int, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    codes = (_widened(x) / scale).round() + zero
    kept = codes.clamp(lowest, highest)
    return ((kept - zero) * scale).to(x.dtype), kept == codes


@_decomposes("fake_quantize_per_channel_affine_cachemask")
def _fake_quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    values, is_kept = _fake_quantize(x, scale.view(shape), zero.view(shape), lowest, highest)
    return values, is_kept


def for_each(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """A `_foreach_` op, as optimizers use them."""
    count = next(len(arg) for arg in args if isinstance(arg, list))
    op = getattr(aten, "linalg_vector_norm" if name == "norm" else name)
    calls = ([arg[i] if isinstance(arg, list) else arg for arg in args] for i in range(count))
    if name in ("addcmul", "addcdiv"):  # Their factor is a keyword in the plain op.
        return [op(*call[:3], value=call[3] if call[3:] else 1) for call in calls]
    return [op(*call, **kwargs) for call in calls]


@_decomposes("fill")
def _fill(x: Tensor, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return torch.zeros_like(x).copy_(value)
    return torch.full_like(x, value)


@_decomposes("zero")
def _zero(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


@_decomposes("copy")
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return torch.zeros_like(x).copy_(source)

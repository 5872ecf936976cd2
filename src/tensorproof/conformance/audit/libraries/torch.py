"""PyTorch, in eager mode."""

from math import prod
from typing import Any

from tensorproof.conformance.audit import conventions
from tensorproof.conformance.audit.adapter import (
    ARITHMETIC,
    BITWISE,
    FUNCTIONS,
    LOGIC,
    NO_KEY_LENGTH,
    ONE_MASK,
    SIMPLE,
    Adapter,
    Name,
    Spelling,
    along,
    binary,
    keywords,
    one_axis,
    span,
    unary,
    unspelled,
)
from tensorproof.conformance.audit.causes import Cause
from tensorproof.conformance.audit.libraries import torch_ways
from tensorproof.conformance.audit.libraries.numpy import slice_update
from tensorproof.conformance.contracts.common.dtypes import Shape

_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}


def _array(values: object, dtype: str) -> str:
    return f"torch.tensor({values}, dtype=torch.{dtype})"


def _tensors(*values: Any) -> str:
    """Operands for a call that takes no Python number in their places."""
    dtype = next(value.dtype for value in values if isinstance(value, Name))
    return ", ".join(str(x) if isinstance(x, Name) else _array(repr(x), dtype) for x in values)


def _of_tensors(name: str) -> Spelling:
    return lambda a, b: f"torch.{name}({_tensors(a, b)})"


def _comparison(name: str) -> Spelling:
    return lambda a, b: f"torch.{name}({f'{a}, {b!r}' if isinstance(a, Name) else _tensors(a, b)})"


def _reduction(name: str) -> Spelling:
    def spelling(x: Name, axis: int | Shape | None = None, keepdims: bool = False) -> str:
        if axis is None and keepdims:
            return f"torch.{name}({x}).reshape({(1,) * x.ndim})"
        return f"torch.{name}({x}{keywords(dim=axis, keepdim=keepdims)})"

    return spelling


def _one_axis(name: str) -> Spelling:
    return lambda x, axis=None, keepdims=False: _reduction(name)(x, one_axis(axis), keepdims)


def _logsumexp(x: Name, axis: int | Shape | None = None, keepdims: bool = False) -> str:
    if axis == ():
        unspelled(torch_ways.NO_AXES.cause)
    return _reduction("logsumexp")(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)


def _index_select(x: Name, index: Name, axis: int = 0) -> str:
    if index.ndim == 1:
        return f"torch.index_select({x}, {axis}, {index})"
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis:][1:])
    return f"torch.index_select({x}, {axis}, {index}.flatten()).reshape({shape})"


def _index_add(x: Name, index: Name, values: Name, axis: int = 0) -> str:
    if index.ndim == 1:
        return f"torch.index_add({x}, {axis}, {index}, {values})"
    shape = (*x.shape[:axis], prod(index.shape), *x.shape[axis:][1:])
    return f"torch.index_add({x}, {axis}, {index}.flatten(), {values}.reshape({shape}))"


def _matmul(a: Name, b: Name, out_dtype: str | None = None) -> str:
    if out_dtype in (None, a.dtype) and (out_dtype is None or a.dtype == b.dtype):
        return f"{a} @ {b}"
    name = {(2, 2): "mm", (3, 3): "bmm"}.get((a.ndim, b.ndim))
    return f"torch.{name}({a}, {b}, out_dtype=torch.{out_dtype})" if name else unspelled(_MM_ONLY)


def _cross_entropy(
    logits: Name, targets: Name, ignore_index: int | None = None, reduction: str = "mean"
) -> str:
    classes_second = f"{logits}.movedim(-1, 1)" if logits.ndim > 2 else logits
    options = keywords(ignore_index=ignore_index, reduction=reduction)
    return f"F.cross_entropy({classes_second}, {targets}{options})"


def _attention(
    q: Name,
    k: Name,
    v: Name,
    causal: bool = False,
    mask: Name | None = None,
    scale: float | None = None,
    key_length: Any = None,
) -> str:
    if causal and mask:
        unspelled(ONE_MASK)
    if key_length:
        unspelled(ONE_MASK if mask else NO_KEY_LENGTH)
    grouped = q.shape[1] != k.shape[1]
    options = keywords(attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return f"F.scaled_dot_product_attention({q}, {k}, {v}{options})"


_MM_ONLY = Cause("missing", "matmul has no output dtype", "Only `mm` and `bmm` take one.")

TORCH = Adapter(
    "torch",
    imports={"torch": "import torch", "F": "import torch.nn.functional as F"},
    preload=("torch",),
    choose_device=lambda device: "" if device == "cpu" else f"torch.set_default_device({device!r})",
    array=_array,
    calls={
        "zeros": lambda shape, dtype: f"torch.zeros({shape}, dtype=torch.{dtype})",
        "ones": lambda shape, dtype: f"torch.ones({shape}, dtype=torch.{dtype})",
        "full": lambda shape, value, dtype: f"torch.full({shape}, {value!r}, dtype=torch.{dtype})",
        "arange": lambda start, stop=None, step=1, *, dtype: (
            f"torch.arange({start}{'' if stop is None else f', {stop}, {step}'}, "
            f"dtype=torch.{dtype})"
        ),
        "bitcast": lambda x, dtype: f"{x}.view(torch.{dtype})",
        "reshape": lambda x, shape: f"{x}.reshape({shape})",
        "permute": lambda x, axes: f"{x}.permute({axes})",
        "slice": lambda x, start=None, stop=None, step=None, axis=0: (
            f"{x}[{along(x, axis, span(start, stop, step))}]"
        ),
        "broadcast_to": lambda x, shape: f"torch.broadcast_to({x}, {shape})",
        "squeeze": lambda x, axis=None: f"torch.squeeze({x}{keywords(dim=axis)})",
        "expand_dims": lambda x, axis: f"torch.unsqueeze({x}, {axis})",
        "contiguous": lambda x: f"{x!r}.contiguous()",
        "concat": lambda xs, axis=0: f"torch.cat({xs}, dim={axis})",
        "slice_update": slice_update("clone"),
        "index_select": _index_select,
        "take_along_axis": lambda x, index, axis=-1: f"torch.take_along_dim({x}, {index}, {axis})",
        "index_add": _index_add,
        "cast": lambda x, dtype: f"{x!r}.to(torch.{dtype})",
        **binary("torch", *ARITHMETIC, *BITWISE, "pow", "bitwise_left_shift"),
        **binary("torch", "bitwise_right_shift", subtract="sub", multiply="mul", divide="div"),
        **{op: _comparison(name) for op, name in _COMPARISONS.items()},
        **{op: _of_tensors(op) for op in ("maximum", "minimum", *LOGIC)},
        **unary("torch", *FUNCTIONS, *SIMPLE, "rsqrt", "erf", "sigmoid", "relu"),
        **unary("torch", bitwise_invert="bitwise_not"),
        **unary("F", "silu"),
        "gelu": lambda x, approximate=False: (
            f"F.gelu({x!r}{keywords(approximate=approximate and 'tanh')})"
        ),
        "clip": lambda x, min=None, max=None: f"torch.clamp({x!r}{keywords(min=min, max=max)})",
        "where": lambda condition, a, b: f"torch.where({condition}, {a!r}, {b!r})",
        **{op: _reduction(op) for op in ("sum", "mean", "any", "all")},
        **{op: _reduction(f"a{op}") for op in ("max", "min")},
        **{op: _one_axis(op) for op in ("prod", "argmax", "argmin")},
        "var": lambda x, axis=None, keepdims=False, correction=0: (
            f"torch.var({x}{keywords(dim=axis, keepdim=keepdims, correction=correction)})"
        ),
        "logsumexp": _logsumexp,
        "cumsum": lambda x, axis=-1: f"torch.cumsum({x}, {axis})",
        "argsort": lambda x, axis=-1, descending=False: (
            f"torch.argsort({x}{keywords(dim=axis, descending=descending, stable=True)})"
        ),
        "sort": lambda x, axis=-1, descending=False: (
            f"torch.sort({x}{keywords(dim=axis, descending=descending, stable=True)}).values"
        ),
        "topk": lambda x, k, axis=-1: f"torch.topk({x}, {k}, {axis})",
        "matmul": _matmul,
        "softmax": lambda x, axis=-1: f"torch.softmax({x}, {axis})",
        "log_softmax": lambda x, axis=-1: f"torch.log_softmax({x}, {axis})",
        "cross_entropy": _cross_entropy,
        "rms_norm": lambda x, weight=None, eps=1e-5: (
            f"F.rms_norm({x}, {x.shape[-1:]}{keywords(weight=weight, eps=eps)})"
        ),
        "layer_norm": lambda x, weight=None, bias=None, eps=1e-5: (
            f"F.layer_norm({x}, {x.shape[-1:]}{keywords(weight=weight, bias=bias, eps=eps)})"
        ),
        "attention": _attention,
    },
    refusals=torch_ways.REFUSALS,
    conventions=(*torch_ways.CONVENTIONS, *conventions.COMMON),
)

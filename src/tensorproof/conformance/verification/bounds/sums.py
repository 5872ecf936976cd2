"""Ops that add up terms, and the error of doing that in any order."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Past these lengths, a sum is taken to be cut into parts, as any sound kernel's is.
_LONGEST_CHAIN = 4096
_LONGEST_DRIFT = 1024

Terms = Callable[[Sequence[Any], Sequence[Tensor]], list[int]]


class Sum(NamedTuple):
    """An op that is linear in each of its float operands, with no negative weight of its own."""

    # The most terms in an element of each result, from the arguments and the results.
    terms: Terms
    is_product: bool = False
    # Its weights come from float32 coordinates, whose error grows with the image.
    interpolates: bool = False


def _reduced(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    return [args[0].numel() // max(results[0].numel(), 1)]


def _last_axis(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    return [args[0].shape[-1]]


def _scanned(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    return [args[0].shape[args[1]] if args[0].dim() else 1]


def _window(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    """Windows may overlap, so there can be more terms than operands for each result."""
    sizes = args[0].numel(), results[0].numel()
    kernel = next((arg for arg in args if isinstance(arg, list | tuple)), ())
    return [max(math.prod(kernel[:3]), 4 * max(sizes) // max(min(sizes), 1))]


def _scattered(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    """The most that one index is repeated, and the element that was there."""
    groups = [arg if isinstance(arg, list | tuple) else [arg] for arg in args]
    indices = [
        item
        for group in groups
        for item in group
        if isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32) and item.numel()
    ]
    return [
        1 + min((int(torch.unique(i, return_counts=True)[1].max()) for i in indices), default=1)
    ]


def _bagged(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    """At worst all in one bag or segment."""
    return [max(arg.shape[0] for arg in args[:2] if isinstance(arg, Tensor) and arg.dim())]


def _convolved(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    return [args[1].numel() // max(results[0].shape[1], 1)]


def _convolved_backward(args: Sequence[Any], results: Sequence[Tensor]) -> list[int]:
    gradient, image, weight = args[:3]
    positions = gradient.numel() // max(gradient.shape[1], 1)
    return [weight.numel() // max(image.shape[1], 1), positions, positions]


def _each(names: str, rule: Sum) -> dict[str, Sum]:
    return dict.fromkeys(names.split(), rule)


SUMS: Mapping[str, Sum] = {
    **_each("sum nansum", Sum(_reduced)),
    "trace": Sum(_last_axis),
    "cumsum": Sum(_scanned),
    **_each("mm bmm mv dot vdot", Sum(_last_axis, is_product=True)),
    **_each(
        """
        _embedding_bag _embedding_bag_forward_only _embedding_bag_backward
        _embedding_bag_dense_backward segment_reduce
        """,
        Sum(_bagged),
    ),
    "_embedding_bag_per_sample_weights_backward": Sum(_last_axis),
    "convolution": Sum(_convolved, is_product=True),
    "convolution_backward": Sum(_convolved_backward, is_product=True),
    **_each(
        """
        avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d
        _adaptive_avg_pool3d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward
        fractional_max_pool3d_backward col2im unfold_backward
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
        upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
        _upsample_nearest_exact3d_backward
        """,
        Sum(_window),
    ),
    **_each(
        """
        index_add scatter_add scatter_reduce index_reduce scatter index_put _index_put_impl
        _unsafe_index_put put embedding_dense_backward bincount
        """,
        Sum(_scattered),
    ),
    **{
        f"{name}{direction}": Sum(_window, interpolates=True)
        for direction in ("", "_backward")
        for name in (
            *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
            *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
        )
    },
}


def only_writes(name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a scatter, with these arguments, adds nothing up."""
    if name in ("scatter", "scatter_reduce", "index_reduce"):
        return arguments.get("reduce") in (None, "amax", "amin")
    return name.endswith(("put", "put_impl")) and not arguments.get("accumulate")


def deviation(result: Tensor, magnitudes: Tensor, terms: int) -> Tensor:
    """The error of a sum in units of one rounding, where `magnitudes` is the sum of |term|.

    Each step rounds a partial sum, which in the worst order grows to the total of the terms of
    one sign. Those errors add as a random walk, except that like terms round alike, and drift.
    """
    total = result.abs()
    walk = (magnitudes + total) * (0.25 * math.sqrt(min(terms, _LONGEST_CHAIN) / 3))
    drift = (total * (total / magnitudes)).nan_to_num_(0) * (min(terms, _LONGEST_DRIFT) / 16)
    return walk.add_(drift).add_(magnitudes, alpha=0.5)


def usual_deviation(result: Tensor, magnitudes: Tensor, terms: int) -> Tensor:
    """The same for terms in no special order, which is what tells a narrow accumulator."""
    total, terms = result.abs(), max(terms, 1)
    drift = (total * (total / magnitudes)).nan_to_num_(0) * (terms / 16)
    return drift.add_(total * math.sqrt(terms) + magnitudes, alpha=0.3)


def interpolation_deviation(operand: Tensor, magnitudes: Tensor) -> Tensor:
    """A coordinate's error moves weight between neighbours, which may be the largest elements."""
    if not magnitudes.numel():
        return magnitudes
    image = tuple(range(2, magnitudes.dim()))
    extent = max(*operand.shape[2:], *magnitudes.shape[2:])
    largest = torch.maximum(operand.abs().amax(image, True), magnitudes.amax(image, True))
    return largest.mul_(extent / 4).expand_as(magnitudes)

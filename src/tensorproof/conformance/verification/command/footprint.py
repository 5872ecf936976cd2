"""How much a reference computes, found on the meta device, where nothing is allocated."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorproof.conformance.verification.command.placing import Redirected

_aten = torch.ops.aten
# A product's multiply-adds cost about this much less than an element of any other op.
_PRODUCTS_PER_ELEMENT = 128
_SMALLEST_GROUP = 8
Build = Callable[[], tuple[Callable[..., object], Sequence[object]]]


@dataclass(frozen=True)
class Footprint:
    # Those of the inputs, the parameters and each op's results, with a share for deep products.
    elements: int
    # For each result, which of its axes are longer than 1. None if the reference was not run.
    outline: list[tuple[bool, ...]] | None

    def has_collapsed_from(self, other: "Footprint") -> bool:
        """A softmax over one element is valid, and no longer the same problem."""
        if self.outline is None or other.outline is None or len(self.outline) != len(other.outline):
            return False
        results = zip(self.outline, other.outline, strict=True)
        return any(sum(mine) < sum(theirs) for mine, theirs in results)


def footprint(build: Build, runs: bool = True) -> Footprint:
    """Of the function and the inputs that `build` gives. It raises what they raise."""
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.device("meta"),
        Redirected("meta", "cpu", "cuda", "mps", "xpu"),
        torch.no_grad(),
    ):
        function, inputs = build()
        held = function.state_dict() if isinstance(function, torch.nn.Module) else {}
        given = sum(t.numel() for t in tree_leaves((inputs, held)) if isinstance(t, Tensor))
        if not runs:
            return Footprint(4 * given, None)
        with _Counter() as counter:
            function(*inputs)
    return Footprint(given + counter.elements, counter.outline)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.elements, self.outline = 0, list[tuple[bool, ...]]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it, which takes seconds.

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs or {}))
        returned = func(*args, **kwargs)
        if func.is_view:
            return returned
        results = [t for t in tree_leaves(returned) if isinstance(t, Tensor)]
        self.elements += sum(t.numel() for t in results)
        self.outline += [tuple(length > 1 for length in t.shape) for t in results]
        if (op := func.overloadpacket) is _aten.convolution:
            spread = args[0] if args[6] else results[0]  # the input, where it is transposed
            self.elements += spread.numel() * math.prod(args[1].shape[1:]) // _PRODUCTS_PER_ELEMENT
        elif op in (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm):
            self.elements += results[0].numel() * args[-1].shape[-2] // _PRODUCTS_PER_ELEMENT
        elif op is _aten.native_group_norm:
            channels, extent, groups = args[4:7]
            self.outline.append((channels > groups, channels * extent >= _SMALLEST_GROUP * groups))
        return returned

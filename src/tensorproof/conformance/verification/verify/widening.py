"""Ops that torch lacks in 16 bits on some device, as its CPU lacks avg_pool3d."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensorproof.conformance.verification.bounds.noise import coarsest


class Widening(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Runs such an op in float32, so that a reference which was written for a GPU still runs."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return func(*args, **kwargs or {})
        except NotImplementedError:
            narrow = coarsest([arg.dtype for arg in args if isinstance(arg, Tensor)])
            if narrow is None or func._schema.is_mutable:
                raise
        result = func(*_cast(args, narrow, torch.float32), **kwargs or {})
        return _cast(result, torch.float32, narrow)


def _cast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda t: t.to(new) if t.dtype == old else t, tree)

"""The example inputs: their names, and what may be done with each."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tensorproof.conformance.verification.bounds.noise import coarsest
from tensorproof.conformance.verification.verify.case import Case
from tensorproof.conformance.verification.verify.layouts import arrangement_of

# An additive mask holds 0, and a number at least this negative.
MASKED = -1e4


class Arguments:
    """Tensors may stand anywhere in the arguments, inside lists, tuples and dicts too."""

    def __init__(
        self, reference: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.positional = _positional_names(reference, len(args))
        self.keywords = list(kwargs)
        if twice := set(self.positional) & set(kwargs):
            raise TypeError(f"`{min(twice)}` is given both by position and in kwargs")
        by_name = dict(zip(self.positional, args, strict=True)) | dict(kwargs)
        leaves, self._structure = pytree.tree_flatten_with_path(by_name)
        self._leaves = {
            f"{path[0].key}{pytree.keystr(path[1:])}": leaf  # type: ignore[attr-defined]
            for path, leaf in leaves
        }
        self.examples = {
            name: leaf for name, leaf in self._leaves.items() if isinstance(leaf, Tensor)
        }
        self._require_torch_tensors()
        self.floats = [name for name, t in self.examples.items() if t.is_floating_point()]
        self.narrow = coarsest([example.dtype for example in self.examples.values()])

    def example(self) -> Case:
        tensors = {name: t.detach().to("cpu", copy=True) for name, t in self.examples.items()}
        return Case("example", tensors, {n: arrangement_of(t) for n, t in self.examples.items()})

    def with_tensors(self, tensors: Mapping[str, object]) -> tuple[list[Any], dict[str, Any]]:
        leaves = [tensors.get(name, leaf) for name, leaf in self._leaves.items()]
        by_name = pytree.tree_unflatten(leaves, self._structure)
        return [by_name[n] for n in self.positional], {n: by_name[n] for n in self.keywords}

    def named(self, option: str, names: Collection[str], others: Collection[str] = ()) -> set[str]:
        """The tensors that `names` mean. The name of a list or a dict means all that it holds."""
        known, found = [*self.examples, *others], set()
        for name in names:
            meant = {item for item in known if item == name or item.startswith(f"{name}[")}
            if not meant:
                raise ValueError(f"{option} names `{name}`, but the tensors are {', '.join(known)}")
            found |= meant
        return found

    def masks(self) -> set[str]:
        """The float inputs that only say yes or no, and so must not be varied."""
        return {name for name in self.floats if _is_mask(name, self.examples[name].detach())}

    def hiding_tensors(self) -> list[str]:
        """The arguments that are objects of other kinds, and hold tensors."""
        others = {name: leaf for name, leaf in self._leaves.items() if name not in self.examples}
        return [
            name
            for name, leaf in others.items()
            if any(
                isinstance(item, Tensor)
                for item in pytree.tree_leaves(dict(getattr(leaf, "__dict__", {})))
            )
        ]

    def _require_torch_tensors(self) -> None:
        for name, leaf in self._leaves.items():
            if isinstance(leaf, Tensor):
                if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
                    raise TypeError(f"`{name}` is sparse, nested or quantized; pass dense tensors")
                if leaf.device.type in ("mps", "meta"):
                    raise ValueError(
                        f"`{name}` is on {leaf.device.type}, where the reference cannot run in "
                        "float64; pass inputs on the CPU, and name the kernel's with `device`"
                    )
            elif hasattr(leaf, "__dlpack__"):
                raise TypeError(
                    f"`{name}` is a {type(leaf).__module__}.{type(leaf).__name__}, and references "
                    "are written in torch; pass torch tensors, and convert them inside the kernel"
                )
        if not self.examples:
            raise TypeError("pass example inputs after the reference, one tensor at least")


def _positional_names(reference: Callable[..., object], count: int) -> list[str]:
    function = reference.forward if isinstance(reference, torch.nn.Module) else reference
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # as for torch's builtins
        parameters = []

    def names() -> Iterator[str]:
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                yield parameter.name

    declared = list(names())[:count]
    return declared + [f"arg{position}" for position in range(len(declared), count)]


def _is_mask(name: str, values: Tensor) -> bool:
    if "mask" in name.lower():
        return True
    others = values.double()[values.double() != 0]
    if not others.numel():
        return False
    return bool(
        (others <= MASKED).all() or (others.numel() < values.numel() and (others == 1).all())
    )

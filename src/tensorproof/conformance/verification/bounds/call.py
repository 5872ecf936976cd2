"""One call of an ATen op, which can be made again with other operands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from tensorproof.conformance.verification.bounds.shadows import (
    is_real_valued,
)

Results = list[Any]


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [mapped(item, change) for item in value]
    return change(value)


def listed(value: Any) -> Results:
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass
class Call:
    func: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # Whether it is a step of a decomposition, and not an op of the reference's own.
    is_inside: bool

    def __post_init__(self) -> None:
        self.name: str = self.func.overloadpacket.__name__
        self.values = [item for arg in (*self.args, *self.kwargs.values()) for item in listed(arg)]
        self.operands: list[Tensor] = [item for item in self.values if is_real_valued(item)]

    def by_name(self) -> dict[str, Any]:
        names = (argument.name for argument in self.func._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    def run(self, change: Callable[[Any], Any] = lambda value: value, **extra: Any) -> Any:
        kwargs = {name: mapped(value, change) for name, value in self.kwargs.items()}
        return self.func(*mapped(self.args, change), **kwargs | extra)

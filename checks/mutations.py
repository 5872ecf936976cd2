"""Mechanical mutations of a torch module: one of the calls that it makes is made otherwise."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]
Change = Callable[[Function, Sequence[Any], Mapping[str, Any]], Any]

_SWAPS: dict[str, Function] = {
    **dict.fromkeys(("add", "add_"), torch.sub),
    **dict.fromkeys(("sub", "mul"), torch.add),
    "div": torch.mul,
    "mean": torch.sum,
    "sum": torch.mean,
    "max": torch.min,
    "min": torch.max,
    "argmax": torch.argmin,
    "argmin": torch.argmax,
    "cumsum": torch.cumprod,
    "sigmoid": torch.tanh,
    "tanh": torch.sigmoid,
    "softmax": F.log_softmax,
    "relu": F.leaky_relu,
    "mish": F.silu,
    "hardswish": F.silu,
    "selu": F.elu,
    "gelu": lambda x, **options: F.gelu(x, approximate="tanh"),
}


class Mutation(NamedTuple):
    position: int
    call: str
    kind: str

    def __str__(self) -> str:
        return f"{self.kind} in call {self.position}, {self.call}"


def _operand(change: Callable[[Tensor], Tensor]) -> Change:
    return lambda function, args, kwargs: function(change(args[0]), *args[1:], **kwargs)


def _result(change: Callable[[Tensor], Tensor]) -> Change:
    return lambda function, args, kwargs: change(function(*args, **kwargs))


def _without_last(x: Tensor) -> Tensor:
    return x.index_fill(-1, torch.tensor([x.shape[-1] - 1]), 0)


def _first_argument(is_it: Callable[[Any], bool], change: Callable[[Any], Any]) -> Change:
    def call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        at = next(place for place, value in enumerate(values) if place and is_it(value))
        values[at] = change(values[at])
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return call


CHANGES: dict[str, Change] = {
    "another op": lambda function, args, kwargs: _SWAPS[function.__name__](
        *args, **{name: value for name, value in kwargs.items() if name != "_stacklevel"}
    ),
    "left out": lambda function, args, kwargs: args[0].clone(),
    "another constant": _first_argument(
        lambda value: isinstance(value, float) and value != 0,
        lambda value: value * (10 if abs(value) < 1e-3 else 1.25),
    ),
    "another integer": _first_argument(lambda value: type(value) is int, lambda value: value - 1),
    "a vector ignored": _first_argument(
        lambda value: isinstance(value, torch.nn.Parameter) and value.squeeze().dim() == 1,
        lambda value: torch.ones_like(value) if value.mean() > 0.5 else torch.zeros_like(value),
    ),
    "last element not read": _operand(_without_last),
    "sign lost": _operand(torch.abs),
    "transposed": _operand(lambda x: x.mT.reshape(x.shape)),
    "off by one": _operand(lambda x: x.roll(1, -1)),
    "last element not written": _result(_without_last),
    "scaled by 1.05": _result(lambda x: x * 1.05),
}


class _Mutating(TorchFunctionMode):
    def __init__(self, mutation: Mutation | None) -> None:
        self.mutation, self.calls = mutation, list[str]()

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_op = not name.startswith("__get") and name not in ("size", "dim")
        if is_op and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            self.calls.append(name)
            if self.mutation and self.mutation.position == len(self.calls):
                return CHANGES[self.mutation.kind](func, args, kwargs)
        return func(*args, **kwargs)


def mutated(model: torch.nn.Module, mutation: Mutation) -> torch.nn.Module:
    """`model` itself, which from now on makes that call otherwise."""

    class Mutant(type(model)):  # type: ignore[misc]
        def forward(self, *inputs: object) -> Any:
            with _Mutating(mutation):
                return super().forward(*inputs)

    model.__class__ = Mutant
    return model


def mutations(model: torch.nn.Module, inputs: Sequence[object]) -> Iterator[Mutation]:
    """All that there are. Many will not apply to their call, or will change nothing."""
    with _Mutating(None) as mode:
        model(*inputs)
    for position, call in enumerate(mode.calls, 1):
        yield from (Mutation(position, call, kind) for kind in CHANGES)

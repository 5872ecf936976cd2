"""Modules without parameters of their own: a sequence, and the activations that stand in one."""

from collections.abc import Iterator
from typing import Any

from tensorproof import kernels as tp
from tensorproof.nn.module import Module


class Sequential(Module):
    """Each module takes what the one before it gives. They are named "0", "1" and so on."""

    def __init__(self, *modules: Module) -> None:
        for module in modules:
            self.append(module)

    def append(self, module: Module) -> None:
        if not isinstance(module, Module):
            kind = type(module).__name__
            raise TypeError(f"Sequential: takes modules one by one, and got a {kind}")
        setattr(self, str(len(self)), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __len__(self) -> int:
        return len([*self.children()])

    def __getitem__(self, place: int | slice) -> Module:
        modules = [*self.children()]
        return Sequential(*modules[place]) if isinstance(place, slice) else modules[place]

    def __setitem__(self, place: int, module: Module) -> None:
        self.set_submodule(str(range(len(self))[place]), module)


class Identity(Module):
    def forward(self, x: tp.Tensor) -> tp.Tensor:
        return x


class ReLU(Module):
    def forward(self, x: tp.Tensor) -> tp.Tensor:
        return tp.relu(x)


class SiLU(Module):
    def forward(self, x: tp.Tensor) -> tp.Tensor:
        return tp.silu(x)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"GELU: `approximate` is 'none' or 'tanh', got {approximate!r}")
        self.approximate = approximate

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        return tp.gelu(x, self.approximate == "tanh")

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"

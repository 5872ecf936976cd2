"""One set of inputs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.layouts import (
    Arrangement,
    Layout,
    contiguous,
    place,
)


class SetAside(Exception):
    """The reference is not sound on this case, or the case is not valid: it says nothing."""


@dataclass(frozen=True)
class Case:
    # Such as "example", "values/large/x", "layout/transposed/x" or "size/n=17".
    name: str
    # By the name of the argument, on the host.
    tensors: Mapping[str, Tensor]
    arrangements: Mapping[str, Arrangement] = field(default_factory=dict)
    # Values for the modules' parameters and buffers, in place of their own.
    state: Mapping[str, Tensor] = field(default_factory=dict)
    # The gradient that comes in for each output. None has them drawn once their shapes are known.
    cotangents: Mapping[str, Tensor] | None = None

    def is_kind(self, *kinds: str) -> bool:
        return any(f"{self.name}/".startswith(f"{kind}/") for kind in kinds)

    @property
    def operands(self) -> dict[str, Tensor]:
        """The arguments, then the gradients that come in, by the names that layouts go by."""
        incoming = {cotangent_name(name): g for name, g in (self.cotangents or {}).items()}
        return {**self.tensors, **incoming}

    def layout(self, name: str, values: Tensor) -> Layout:
        return self.arrangements.get(name, contiguous)(values.shape)

    def as_stored(self) -> "Case":
        """With the values that its layouts can hold, where elements share a place."""
        tensors = dict(self.tensors)
        for name, values in self.tensors.items():
            if (layout := self.layout(name, values)) != contiguous(values.shape):
                tensors[name] = place(values, layout, values.device, 0, 0).tensor.contiguous()
        return replace(self, tensors=tensors)


def cotangent_name(output: str) -> str:
    """What `arrangements` and a report call the gradient that comes in for an output."""
    return f"grad_{output}"


def generator(seed: int, *names: str) -> torch.Generator:
    """By name, so that a case has the same values whichever others run."""
    return torch.Generator().manual_seed(zlib.crc32(repr((seed, names)).encode()))


def normal(shape: torch.Size, source: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=source, dtype=torch.float32, device="cpu").double()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

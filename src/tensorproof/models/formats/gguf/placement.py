"""Where each of a module's tensors lies in a GGUF file, as its family's `Gguf` says."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorproof import nn
from tensorproof.kernels.spec import Shape
from tensorproof.models.families.gguf import Gguf, Order, Stored, Values
from tensorproof.nn.state import Slot


class Placement(NamedTuple):
    """A tensor as `stack` matrices of `count` rows of `width` numbers. A vector's rows are one."""

    names: tuple[str, ...]
    shape: Shape  # in the file, of all the names' rows together
    axis: int  # along which the rows are counted
    rows: Order | None
    columns: Order | None
    values: Values | None

    @property
    def stack(self) -> int:
        return math.prod(self.shape[: self.axis])

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.shape[self.axis]

    @property
    def width(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def share(self) -> int:
        """How many of a matrix's rows each name has."""
        return self.count // len(self.names)

    def shape_of(self, rows: int) -> Shape:
        return (*self.shape[: self.axis], rows, *self.shape[self.axis + 1 :])


def _holder(module: nn.Module, path: list[str]) -> Any:
    found: Any = module
    for step in path:
        found = found[int(step)] if step.isdigit() else getattr(found, step)
    return found


def _place(layout: Gguf, module: nn.Module, name: str, shape: Shape) -> Placement:
    layer, _, kind = name.rpartition(".")
    candidates = [(name, ""), *([(layer, f".{kind}")] if kind in ("weight", "bias") else [])]
    matches = [
        (end.count(".") + bool(suffix), not suffix, end, whole, suffix)
        for whole, suffix in candidates
        for end in layout.names
        if f".{whole}".endswith(f".{end}")
    ]
    if not matches:
        raise ValueError(f"llama.cpp's {layout.architecture} has no place for {name}")
    *_, end, whole, suffix = max(matches)
    stored = entry if isinstance(entry := layout.names[end], Stored) else Stored(entry)
    own = (stored.name,) if isinstance(stored.name, str) else stored.name
    block = next((f"blk.{part}." for part in name.split(".") if part.isdigit()), "")
    if stored.squeezed:
        shape = tuple(size for size in shape if size != 1)
    shape = shape or (1,)
    axis = len(shape) - (1 if len(shape) == 1 or name.endswith("bias") else 2)
    holder = _holder(module, whole.split(".")[: -end.count(".") - 1])
    rows = stored.rows(holder) if stored.rows else None
    if stored.interleaved:
        in_turn = np.arange(shape[axis]).reshape(-1, len(own)).T.reshape(-1)
        rows = in_turn if rows is None else rows[in_turn]
    columns = stored.columns(holder) if stored.columns and axis < len(shape) - 1 else None
    names = tuple(block + part + suffix for part in own)
    return Placement(names, shape, axis, _moving(rows), _moving(columns), stored.values)


def _moving(order: Order | None) -> Order | None:
    return None if order is None or (np.diff(order) == 1).all() else order


def placements(
    layout: Gguf, module: nn.Module, tensors: Mapping[str, Slot]
) -> dict[str, Placement]:
    return {
        name: _place(layout, module, name, slot.parameter.shape) for name, slot in tensors.items()
    }

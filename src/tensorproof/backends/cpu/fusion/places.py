"""Where a block's values lie, and the stages that read and write them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorproof.backends.planning import Loops


@dataclass(eq=False)
class Place:
    """In an operand of the kernel, or else in a task's own buffers. All is in bytes."""

    operand: int | None
    rows: Loops = field(default_factory=list)
    step: int = 0
    nbytes: int = 0
    """Of a buffer."""

    @property
    def moves(self) -> bool:
        return bool(self.step) or any(step for _, (step,) in self.rows)


class Operand(NamedTuple):
    """As a stage reads a place. See `Operand` in fused.h."""

    place: Place
    step: int
    row_step: int = 0
    repeats: bool = False


class Instruction(NamedTuple):
    code: str
    operands: tuple[Operand, ...]
    offset: int = 0


@dataclass
class Stage:
    kind: str
    operands: list[Operand]
    is_per_row: bool
    parameters: dict[str, Any]
    cost: float = 0
    """For an element, in plain copies."""
    goes_by_rows: bool = False
    instructions: list[Instruction] = field(default_factory=list)

    def all_operands(self) -> Iterator[Operand]:
        yield from self.operands
        for instruction in self.instructions:
            yield from instruction.operands


class Entries(list[Mapping[str, Any]]):
    """A list among a kernel's parameters. See `Entry` in fused.h."""


def flattened(parameters: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in parameters.items():
        if type(value) is Entries:
            for number, entry in enumerate(value):
                flat.update(flattened(entry, f"{prefix}{name}.{number}."))
            value = len(value)
        flat[prefix + name] = value
    return flat

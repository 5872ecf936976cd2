"""What the catalog knows of an op, and what its workloads are built from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorproof.bench.ops.workloads import Array, Operand, Shape, Workload, label
from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType, as_dtype

# Each group begins with the dtypes that are timed when none is named.
FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.float64)
INTEGERS = (dtypes.int32, *(dtype for dtype in dtypes.INTEGERS if dtype is not dtypes.int32))
NUMERIC = (*FLOATS, *INTEGERS)
ALL = (*NUMERIC, dtypes.bool_)


@dataclass(frozen=True)
class Dimensions:
    """What the sizes of a shape mean, and the shapes that are timed when none is given."""

    spellings: tuple[str, ...]
    """Such as "MxKxN". A leading "..." stands for any number of sizes."""
    meaning: str
    standard: tuple[Shape, ...]
    other: tuple[Shape, ...]
    gpu: tuple[Shape, ...]

    def fit(self, shape: Shape) -> bool:
        return any(
            len(shape) >= len(names) - 1 if names[0] == "..." else len(shape) == len(names)
            for names in (spelling.split("x") for spelling in self.spellings)
        )

    def __str__(self) -> str:
        return f"{' or '.join(self.spellings)}: {self.meaning}"


def any_rank(meaning: str, spelling: str = "...xN") -> Dimensions:
    return Dimensions(
        (spelling,), meaning, ((2048, 2048), (16, 4096)), ((7, 33, 129),), ((8192, 8192),)
    )


OF_X = any_rank("the shape of x, of any rank")
OF_RESULT = any_rank("the shape of the result, of any rank")
OF_MATRICES = any_rank("the shape of x, with two axes or more", "...xROWSxCOLUMNS")


def whole_number(text: str) -> int | None:
    """A spreadsheet may write 128 as 128.0."""
    match = re.fullmatch(r"([+-]?[0-9](?:_?[0-9]){0,99})(\.0+)?", text)
    return int(match[1]) if match else None


def dtype_named(text: str) -> DType:
    try:
        return as_dtype(re.sub(r"^(torch|tp|np)\.", "", text.lower()).replace("fp", "f"))
    except TypeError as error:
        raise ValueError(str(error)) from None


@dataclass(frozen=True)
class Request:
    """One op at one shape, in one dtype. A setting that does not suit them is a ValueError."""

    op: str
    shape: Shape
    dtype: DType
    second: Shape | None = None
    """The second operand's shape, where it differs."""
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        shapes = " + ".join(label(*shape) for shape in (self.shape, self.second) if shape)
        settings = (f" {name}={value}" for name, value in sorted(self.settings.items()))
        return shapes + "".join(settings).replace("axis=", "axis ")

    @property
    def x(self) -> Operand:
        return Operand(self.shape)

    def showing(self, **settings: int) -> "Request":
        """For a default that a reader of the row could not guess."""
        shown = {name: str(value) for name, value in settings.items()}
        return replace(self, settings={**self.settings, **shown})

    def count(self, name: str, default: int, most: int = 2**40) -> int:
        text = self.settings.get(name, str(default))
        value = whole_number(text)
        if value is None or not 1 <= value <= most:
            raise ValueError(f"{name} must be a whole number from 1 to {most}, got {text!r:.40}")
        return value

    def choice(self, name: str, *options: str) -> str:
        """The first option is the default."""
        value = self.settings.get(name, options[0]).lower()
        if value not in options:
            raise ValueError(f"{name} must be {' or '.join(options)}, got {value!r:.40}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        if name not in self.settings:
            return default
        return self.choice(name, "true", "false", "1", "0") in ("true", "1")

    def axes(self, default: int = -1, rank: int | None = None) -> Shape:
        """Counted from the front, and in order."""
        rank, text = rank or len(self.shape), self.settings.get("axis", str(default))
        if text.lower() in ("all", "none"):
            return tuple(range(rank))
        found = set()
        for part in text.split(","):
            axis = whole_number(part.strip())
            if axis is None or not -rank <= axis < rank:
                raise ValueError(f"an axis must be from {-rank} to {rank - 1}, got {part!r:.40}")
            if axis % rank in found:
                raise ValueError(f"axis {axis % rank} comes twice")
            found.add(axis % rank)
        return tuple(sorted(found))

    def axis(self, default: int = -1, rank: int | None = None) -> int:
        axis, *others = self.axes(default, rank)
        if others:
            raise ValueError("it takes one axis; for a row along each, repeat --axis")
        return axis

    def resized(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def workload(
        self,
        operands: Sequence[Operand],
        ours: Callable[..., Any],
        peer: Callable[..., object],
        **facts: Any,
    ) -> Workload:
        return Workload(self.op, self.label, tuple(operands), ours, peer, **facts)


@dataclass(frozen=True)
class Entry:
    op: str
    peer: str
    """PyTorch's call, as the listing shows it."""
    dimensions: Dimensions
    dtypes: tuple[DType, ...]
    build: Callable[[Request], Workload | list[Workload]]
    settings: Mapping[str, str] = field(default_factory=dict)
    """What each means, by its name."""
    broadcasts: bool = False
    why_no_other_dtype: str = ""

    @property
    def usual_dtypes(self) -> tuple[DType, ...]:
        return FLOATS[:3] if self.dtypes[0].is_float else self.dtypes[:1]


LAST_AXIS = {"axis": "the last by default"}
FIRST_AXIS = {"axis": "0 by default"}


def positive(values: Array) -> Array:
    result: Array = abs(values) + 1
    return result

"""How the tensors of a checkpoint map to those of its module, where they are not the same."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from tensorproof.kernels.spec import Shape
from tensorproof.nn.state import Slot

EACH = "{}"
MOST_TENSORS = 2**19


@dataclass(frozen=True)
class Layout:
    """A tensor of a Hugging Face folder, and the module's tensors that it holds.

    Attributes:
        stored: The end of its name. With `{}` in it there is one for each entry of a stack.
        parts: The ends of the module's names, after the same start. Their rows lie end to end.
        stacked: Whether the parts' first axis counts experts, each of which is laid out alone.
        interleaved: Whether the parts give a row each in turn.
        transposed: Whether those rows are stored as columns.
    """

    stored: str
    parts: tuple[str, ...]
    _: KW_ONLY
    stacked: bool = False
    interleaved: bool = False
    transposed: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.parts, str) or not self.parts:
            raise TypeError(f"Layout: the parts of {self.stored} must be a tuple of names")
        if EACH in self.stored and not self.stacked:
            raise ValueError(f"Layout: {self.stored} names each entry of a stack; set stacked=True")


class Placement(NamedTuple):
    """A layout at one place in a module. A slab is one entry of a stack, or else a whole tensor."""

    layout: Layout
    stored: str
    rows: Mapping[str, range]  # those of each slab that each of the module's tensors has
    slab: Shape  # before any transposition
    slabs: int

    @property
    def is_apart(self) -> bool:
        """Whether each slab is a stored tensor."""
        return not self.layout.stacked or EACH in self.stored

    @property
    def names(self) -> list[str]:
        if EACH not in self.stored:
            return [self.stored]
        return [self.stored.replace(EACH, str(entry)) for entry in range(self.slabs)]

    def shape_with(self, slab: Shape) -> Shape:
        """That of a stored tensor whose slabs have this shape."""
        return slab if self.is_apart else (self.slabs, *slab)

    @property
    def stored_shape(self) -> Shape:
        return self.shape_with(self.slab[::-1] if self.layout.transposed else self.slab)


def _as_it_is(name: str, slot: Slot) -> Placement:
    shape = slot.parameter.shape
    layout = Layout(name, (name,), transposed=slot.transposed and len(shape) > 1)
    return Placement(layout, name, {name: range(shape[0] if shape else 1)}, shape, 1)


def _placed(layout: Layout, start: str, shapes: Mapping[str, Shape]) -> Placement:
    names = [start + part for part in layout.parts]
    axis, first = int(layout.stacked), shapes[names[0]]
    # Parts that alternate have as many rows, too.
    free = axis + (not layout.interleaved)
    forms = {(len(shapes[name]), shapes[name][:axis], shapes[name][free:]) for name in names}
    if len(forms) > 1 or len(first) <= axis or (layout.transposed and len(first) != axis + 2):
        found = ", ".join(f"{name} {list(shapes[name])}" for name in names)
        raise ValueError(f"the layout of {layout.stored} does not fit {found}")
    total, top, rows = sum(shapes[name][axis] for name in names), 0, {}
    for place, name in enumerate(names):
        end = top + shapes[name][axis]
        rows[name] = range(place, total, len(names)) if layout.interleaved else range(top, end)
        top = end
    slab = (total, *first[axis + 1 :])
    return Placement(layout, start + layout.stored, rows, slab, first[0] if axis else 1)


def _options(layouts: Sequence[Layout], shapes: Mapping[str, Shape]) -> Iterator[Placement]:
    for layout in layouts:
        for name in shapes:
            if f".{name}".endswith(f".{layout.parts[0]}"):
                start = name.removesuffix(layout.parts[0])
                if all(start + part in shapes for part in layout.parts):
                    yield _placed(layout, start, shapes)


def placements(
    layouts: Sequence[Layout],
    slots: Mapping[str, Slot],
    is_stored: Callable[[str], bool] = lambda name: False,
) -> dict[str, Placement]:
    """For each tensor, the first layout that a file has some of, or else the first that fits.

    A file may also have a tensor as the module does.
    """
    plain = {name: _as_it_is(name, slot) for name, slot in slots.items()}
    if not layouts:
        return plain
    shapes = {name: slot.parameter.shape for name, slot in slots.items()}
    options = [*_options(layouts, shapes), *plain.values()]
    if (count := sum(option.slabs for option in options if EACH in option.stored)) > MOST_TENSORS:
        raise ValueError(
            f"the experts would be {count:,} tensors, and the most is {MOST_TENSORS:,}"
        )
    found: dict[str, Placement] = {}
    for option in sorted(options, key=lambda option: not any(map(is_stored, option.names))):
        if found.keys().isdisjoint(option.rows):
            found |= dict.fromkeys(option.rows, option)
    return {name: found[name] for name in slots}

"""A problem in KernelBench's convention, and smaller sizes at which it is still that problem."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from tensorproof.conformance.verification.command.footprint import Footprint, footprint
from tensorproof.conformance.verification.command.placing import Redirected
from tensorproof.conformance.verification.command.source_file import Settings, SourceFile

# In the elements of a `Footprint`.
MOST_ELEMENTS = 1 << 19
MOST_INTERPRETED_ELEMENTS = 1 << 16
# These say what is computed, and not how much of it.
_WINDOW = re.compile("kernel|stride|pad|dilation|pool|seed", re.IGNORECASE)
_BATCH = re.compile("batch", re.IGNORECASE)
_SHORTEST = 4
# A batch only repeats the work, so it ends about this much shorter than the other sizes.
_BATCH_WEIGHT = 8

Size = int | tuple[int, ...]
# A name, and the place in it if it holds a tuple.
_Place = tuple[str, int | None]
_Lengths = dict[_Place, int]
Build = Callable[[ModuleType], tuple[Callable[..., object], Sequence[object]]]


class Reduction(NamedTuple):
    # For `SourceFile.run`. Both hold only the names that have changed.
    sizes: dict[str, Size]
    original: dict[str, Size]
    # What remains, which is more than was asked for if no valid model is smaller.
    elements: int


def model_and_inputs(module: ModuleType) -> tuple[Callable[..., object], Sequence[object]]:
    return module.Model(*module.get_init_inputs()), module.get_inputs()


def reduced_sizes(
    file: SourceFile,
    most_elements: int = MOST_ELEMENTS,
    settings: Settings | None = None,
    build: Build = model_and_inputs,
    needs: Sequence[str] = ("Model", "get_inputs", "get_init_inputs"),
) -> Reduction:
    """Halve the file's module-level sizes, longest first, until the reference is small enough.

    Equal sizes stay equal, odd ones odd, and multiples of a tile stay so for as long as they are
    longer than it. The names in `settings` keep those values. `build` gives the reference and its
    inputs from the file, of which it `needs` those names. What it raises at the file's own sizes
    is raised here.
    """
    given = dict(settings or {})
    file.import_for(needs)  # A neighbour is imported once, and must keep real tensors.
    with torch.device("meta"), Redirected("meta", "cuda"):
        own = vars(file.run_for(needs, given))
    names = [n for n in file.literal_names() if n not in given and _is_size(n, own.get(n))]
    start = lengths = dict(_places({name: own[name] for name in names}))

    def measure(lengths: _Lengths, runs: bool) -> Footprint:
        return footprint(lambda: build(file.run_for(needs, given | _sizes(lengths))), runs)

    try:
        first = current = measure(lengths, True)
    except Exception:  # It may need values, which the meta device does not have.
        first = current = measure(lengths, False)
    while current.elements > most_elements:
        for smaller in _steps(lengths, start):
            try:
                found = measure(smaller, first.outline is not None)
            except Exception:
                continue
            if found.elements < current.elements and not found.has_collapsed_from(first):
                lengths, current = smaller, found
                break
        else:
            break
    changed = {name: size for name, size in _sizes(lengths).items() if size != own[name]}
    return Reduction(changed, {name: own[name] for name in changed}, current.elements)


def _is_size(name: str, value: object) -> bool:
    parts = value if type(value) is tuple else (value,)
    return not _WINDOW.search(name) and bool(parts) and all(type(part) is int for part in parts)


def _places(sizes: Mapping[str, Size]) -> Iterator[tuple[_Place, int]]:
    for name, size in sizes.items():
        if isinstance(size, int):
            yield (name, None), size
        else:
            yield from (((name, place), length) for place, length in enumerate(size))


def _sizes(lengths: _Lengths) -> dict[str, Size]:
    tuples = {name: tuple(v for (n, _), v in lengths.items() if n == name) for name, _ in lengths}
    return {name: lengths.get((name, None), parts) for name, parts in tuples.items()}


def _half(length: int) -> int:
    return length // 2 | length % 2


def _steps(lengths: _Lengths, start: _Lengths) -> Iterator[_Lengths]:
    """Each way to halve something, the best first. Sizes that must agree take several at once."""
    alike: dict[tuple[bool, int, int], list[_Place]] = {}
    for place, length in lengths.items():
        if length >= _SHORTEST:
            alike.setdefault((bool(_BATCH.search(place[0])), length, start[place]), []).append(
                place
            )
    taken = {length for is_batch, length, _ in alike if not is_batch}

    def urgency(key: tuple[bool, int, int]) -> float:
        is_batch, length, _ = key
        # Two sizes that have become equal would hide a kernel that takes one for the other.
        return length * _BATCH_WEIGHT if is_batch else length / (5 if _half(length) in taken else 1)

    def halved(*groups: list[_Place]) -> _Lengths:
        return lengths | {place: _half(lengths[place]) for group in groups for place in group}

    groups = [alike[key] for key in sorted(alike, key=urgency, reverse=True)]
    long = [group for group in groups if _half(lengths[group[0]]) >= _SHORTEST]
    for group in long:
        yield halved(group)
        yield from (halved(group, other) for other in groups if other is not group)
    yield halved(*long)
    yield from (halved([place]) for group in long if group[1:] for place in group)

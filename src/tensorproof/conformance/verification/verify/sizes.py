"""The axes that a user names, and the inputs at other sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tensorproof.conformance.verification.verify.arguments import MASKED, Arguments
from tensorproof.conformance.verification.verify.case import Case, SetAside

# Either side of the edges of the usual tiles, and sizes below any.
_TILE_EDGES = (1, 3, 17, 33, 63, 65, 129, 257, 1025, 4097)
# While one axis varies, the others are at most this long: cheap, and a multiple of most tiles.
_AT_REST = 64
_INDICES = (torch.int64, torch.int32)
LARGEST_SIZE = 1 << 24


@dataclass(frozen=True)
class Axis:
    """One size, and each axis of an input that has it."""

    name: str
    length: int
    places: tuple[tuple[str, int], ...]
    # The user's, where they gave some.
    sizes: tuple[int, ...] | None = None

    @property
    def at_rest(self) -> int:
        return self.length if self.sizes else min(self.length, _AT_REST)

    def candidates(self) -> list[int]:
        return sorted(set(self.sizes or {*_TILE_EDGES, self.length - 1, self.length + 1} - {0, -1}))


def named_axes(
    arguments: Arguments,
    axes: str | Mapping[str, str] | None,
    sizes: Mapping[str, Iterable[int]] | None,
) -> list[Axis]:
    places: dict[str, list[tuple[str, int]]] = {}
    for tensor, pattern in _patterns(arguments, axes or {}).items():
        for axis, word in _words(tensor, pattern, arguments.examples[tensor].shape):
            places.setdefault(word, []).append((tensor, axis))
    if unknown := set(sizes or ()) - set(places):
        raise ValueError(f"sizes names `{min(unknown)}`, and axes does not")
    found = []
    for name, where in places.items():
        lengths = {arguments.examples[tensor].shape[axis]: tensor for tensor, axis in where}
        if len(lengths) > 1:
            both = " and ".join(f"{length} in `{tensor}`" for length, tensor in lengths.items())
            raise ValueError(f"the axis `{name}` is {both}")
        given = _sizes(name, sizes[name]) if sizes and name in sizes else None
        found.append(Axis(name, next(iter(lengths)), tuple(where), given))
    return found


def likely_axes(case: Case, named: Sequence[Axis]) -> list[Axis]:
    """The named axes at their lengths in `case`, and the others grouped by length."""
    taken = {place for axis in named for place in axis.places}
    groups: dict[int, list[tuple[str, int]]] = {}
    for name, tensor in case.tensors.items():
        for axis, length in enumerate(tensor.shape):
            if (name, axis) not in taken:
                groups.setdefault(length, []).append((name, axis))
    current = [replace(a, length=case.tensors[a.places[0][0]].shape[a.places[0][1]]) for a in named]
    return current + [Axis("", length, tuple(places)) for length, places in groups.items()]


def sharing_axis(case: Case, first: str, position: int) -> list[Axis]:
    """An axis of one input, with each set of inputs that may have it too, the smallest first."""
    shapes = {name: tensor.shape for name, tensor in case.tensors.items()}
    own = shapes[first]
    same = [name for name, shape in shapes.items() if shape == own]
    leading = [
        name for name, shape in shapes.items() if shape[: position + 1] == own[: position + 1]
    ]
    groups = dict.fromkeys(tuple((name, position) for name in g) for g in ([first], same, leading))
    return [Axis("", own[position], places) for places in groups]


def resized(
    case: Case, axis: Axis, length: int, start: int = 0, keep_indices: bool = False
) -> Case:
    """Cut to `length` from `start`, or grown by repeating the last slice, so masks stay valid.

    Integers that could index the axis are brought into its new range, and distinct ones stay so.
    """
    tensors = dict(case.tensors)
    for name, position in axis.places:
        last = tensors[name].shape[position] - 1
        index = torch.arange(start, start + length, device="cpu").clamp_(max=last)
        tensors[name] = tensors[name].index_select(position, index)
    for name, whole in case.tensors.items():
        if length and not keep_indices and whole.dtype in _INDICES and tensors[name].numel():
            tensors[name] = _valid_indices(tensors[name], whole, axis.length, length)
    return replace(case, tensors=tensors, cotangents=None)


def _valid_indices(indices: Tensor, whole: Tensor, old: int, new: int) -> Tensor:
    """`indices` is `whole` cut or extended, and an axis has gone from `old` to `new`."""
    largest, flat = int(whole.max()), whole.flatten()
    if _are_offsets(whole) and largest == old and indices.shape == whole.shape:
        return (indices.long() * new // old).to(indices.dtype)
    could_index = 1 < largest <= old
    if could_index and new < old:
        if (flat[1:] >= flat[:-1]).all() and not _are_distinct(whole):  # lengths or offsets
            return indices.clamp(max=new - (largest < old))
        indices = torch.where(indices >= new, indices % new, indices)
    if not _are_distinct(whole):
        return indices
    values = indices.flatten().tolist()
    unused = iter(
        sorted(set(range(min(new if could_index else largest + 1, 2 * len(values)))) - set(values))
    )
    seen: set[int] = set()
    for position, value in enumerate(values):
        values[position] = next(unused, value) if value in seen else value
        seen.add(value)
    return torch.tensor(values, dtype=indices.dtype, device="cpu").view(indices.shape)


def _are_offsets(indices: Tensor) -> bool:
    """Where sequences start in a packed batch, and where the last ends."""
    return (
        indices.dim() == 1
        and len(indices) > 1
        and bool(indices[0] == 0 and (indices.diff() >= 0).all())
    )


def _are_distinct(indices: Tensor) -> bool:
    """More so than chance would make them, as in a permutation or the slots of a cache."""
    count = indices.numel()
    is_dense = count > 3 and indices.min() >= 0 and count * count > int(indices.max())
    return bool(is_dense or _are_offsets(indices)) and len(torch.unique(indices)) == count


def require_valid(example: Case, case: Case) -> None:
    """What a kernel may assume of the example's indices and masks still holds at these sizes."""
    for name, whole in example.tensors.items():
        now = case.tensors[name]
        if (
            whole.dtype in _INDICES
            and _are_distinct(whole)
            and len(torch.unique(now)) < now.numel()
        ):
            raise SetAside(f"the indices in `{name}` cannot all differ at this size")
        if _has_empty_row(now) and not _has_empty_row(whole):
            raise SetAside(f"at this size, the mask `{name}` hides a whole row")


def _has_empty_row(mask: Tensor) -> bool:
    if (
        mask.dim() < 2
        or not mask.numel()
        or not (mask.dtype == torch.bool or mask.is_floating_point())
    ):
        return False
    is_kept = mask if mask.dtype == torch.bool else mask.double() > MASKED
    return not is_kept.any(-1).all()


def _patterns(arguments: Arguments, axes: str | Mapping[str, str]) -> Mapping[str, str]:
    if isinstance(axes, str):
        patterns, names = axes.split(","), list(arguments.examples)
        if len(patterns) > len(names):
            raise ValueError(
                f"axes has {len(patterns)} patterns, and the tensors are {', '.join(names)}"
            )
        return {name: text for name, text in zip(names, patterns, strict=False) if text.strip()}
    if not isinstance(axes, Mapping) or not all(isinstance(text, str) for text in axes.values()):
        raise TypeError('axes is a string such as "m k, k n", or a dict such as {"x": "m k"}')
    return {
        tensor: text
        for name, text in axes.items()
        for tensor in sorted(arguments.named("axes", [name]))
    }


def _words(tensor: str, pattern: str, shape: torch.Size) -> list[tuple[int, str]]:
    words = pattern.split()
    if words.count("...") == 1:
        at = words.index("...")
        words[at : at + 1] = ["_"] * (len(shape) - len(words) + 1)
    if len(words) != len(shape):
        raise ValueError(
            f"axes gives `{tensor}` {pattern.strip()!r}, and its shape is {tuple(shape)}"
        )
    for word, length in zip(words, shape, strict=True):
        if not word.isidentifier() and word != str(length):
            raise ValueError(
                f"in axes, {word!r} of `{tensor}` is not a name, `_`, `...` or its length, {length}"
            )
        if word != "_" and not length:
            raise ValueError(f"the axis `{word}` of `{tensor}` is empty")
    return [(axis, word) for axis, word in enumerate(words) if word.isidentifier() and word != "_"]


def _sizes(name: str, given: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else (given,)
    if not sizes or not all(type(size) is int and 0 <= size <= LARGEST_SIZE for size in sizes):
        raise ValueError(
            f"the sizes of `{name}` are whole numbers up to {LARGEST_SIZE:,}, one at least"
        )
    return sizes

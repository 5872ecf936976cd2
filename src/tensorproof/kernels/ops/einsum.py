"""Sums of products in Einstein's notation, as views, sums and matrix products."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from math import prod
from string import ascii_letters
from typing import NamedTuple, TypeAlias

from tensorproof.kernels import dtypes, rules
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.ops import layout, reductions
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.elementwise import multiply
from tensorproof.kernels.ops.layout import permute, reshape
from tensorproof.kernels.ops.linalg import matmul
from tensorproof.kernels.spec import Shape, Spec
from tensorproof.kernels.tensor import Tensor

Labels: TypeAlias = tuple[str, ...]
"""A letter for each axis. Those of an ellipsis are "...1", "...2" and so on, from its end."""

_ELLIPSIS = "..."


class _Equation(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels
    sizes: Mapping[str, int]


class _Term(NamedTuple):
    tensor: Tensor
    labels: Labels


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """The sum of products that `subscripts` spells, as in NumPy: `"bij,bjk->bik"`.

    The operands have one dtype, and the result has the dtype that `sum` gives for it. Pairs are
    multiplied by `matmul`, the cheapest first.
    """
    with rules.errors_of("einsum"):
        if not isinstance(subscripts, str):
            kind = type(subscripts).__name__
            raise TypeError(f'`subscripts` must be a string like "ij,jk->ik", got {kind}')
        specs = tuple(rules.spec_of(x, "operands") for x in operands)
        inputs, output, sizes = _equation(subscripts, specs)
    dtype = dtypes.total_dtype(specs[0].dtype)

    terms = [_distinct(*each) for each in zip(operands, inputs, specs, strict=True)]
    for n, term in enumerate(terms):
        others = (label for other in (*terms[:n], *terms[n + 1 :]) for label in other.labels)
        terms[n] = _summed(term, {*output, *others})
    while len(terms) > 1:
        first, second = _cheapest_pair(terms, sizes)
        b, a = terms.pop(second), terms.pop(first)
        kept = {*output, *(label for term in terms for label in term.labels)}
        # Only the last product may round to 16 bits.
        terms.append(_contracted(a, b, kept, sizes, dtypes.accumulator(dtype) if terms else dtype))
    return cast(_arranged(terms[0], [(label,) for label in output]), dtype)


@lru_cache(maxsize=256)
def _equation(subscripts: str, specs: tuple[Spec, ...]) -> _Equation:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    written = left.split(",")
    if len(written) != len(specs):
        raise ValueError(f"{subscripts!r} names {len(written)} operands, and got {len(specs)}")
    rules.require_same_device(*specs)
    rules.require_same_dtype(*specs)
    rules.require_dtype(specs[0], dtypes.NUMERIC)
    inputs = tuple(map(_input_labels, written, specs))
    sizes = _sizes(inputs, specs)

    broadcast = _ellipsis(sum(label.startswith(_ELLIPSIS) for label in sizes))
    if not arrow:
        uses = Counter(label for labels in inputs for label in labels if label not in broadcast)
        return _Equation(inputs, (*broadcast, *sorted(x for x in uses if uses[x] == 1)), sizes)
    before, dots, after = _letters(right)
    if broadcast and not dots:
        raise ValueError(f"the output of {subscripts!r} needs '...' for the operands' further axes")
    for label, count in Counter(before + after).items():
        if count > 1 or label not in sizes:
            problem = "twice" if count > 1 else "but no operand has it"
            raise ValueError(f"the output of {subscripts!r} has {label!r} {problem}")
    return _Equation(inputs, (*before, *broadcast, *after), sizes)


def _letters(text: str) -> tuple[str, str, str]:
    """Those before an ellipsis, the ellipsis if there is one, and those after it."""
    before, dots, after = text.partition(_ELLIPSIS)
    if not set(before + after) <= set(ascii_letters):
        raise ValueError(f"subscripts are letters, with at most one '...'; got {text!r}")
    return before, dots, after


def _ellipsis(rank: int) -> Labels:
    return tuple(f"{_ELLIPSIS}{n}" for n in range(rank, 0, -1))


def _input_labels(text: str, spec: Spec) -> Labels:
    before, dots, after = _letters(text)
    further = spec.ndim - len(before) - len(after)
    if further < 0 or (further and not dots):
        raise ValueError(f"{text!r} does not name the {spec.ndim} axes of {spec}")
    return (*before, *_ellipsis(further), *after)


def _sizes(inputs: Sequence[Labels], specs: Sequence[Spec]) -> dict[str, int]:
    """A size of 1 broadcasts between operands, but not along one operand's diagonal."""
    sizes: dict[str, int] = {}
    for labels, spec in zip(inputs, specs, strict=True):
        own: dict[str, int] = {}
        for label, n in zip(labels, spec.shape, strict=True):
            if own.setdefault(label, n) != n:
                raise ValueError(f"the axes {label!r} of {spec} differ in size")
            if sizes.get(label, 1) == 1:
                sizes[label] = n
            elif n not in (1, sizes[label]):
                name = label[: len(_ELLIPSIS)]
                raise ValueError(f"{name!r} has the size {sizes[label]}, but {n} in {spec}")
    return sizes


def _distinct(x: Tensor, labels: Labels, spec: Spec) -> _Term:
    """`x` without its axes of size 1, which so broadcast, and with one axis for each label."""
    labels = tuple(label for label, n in zip(labels, spec.shape, strict=True) if n != 1)
    x = reshape(x, tuple(n for n in spec.shape if n != 1))
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        rest = [axis for axis in range(x.ndim) if axis not in pair]
        n, x = x.shape[pair[0]], permute(x, (*rest, *pair))
        x = layout.slice(reshape(x, (*x.shape[:-2], n * n)), step=n + 1, axis=-1)
        labels = (*(labels[axis] for axis in rest), twice)
    return _Term(x, labels)


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    """Sum over the labels that nothing else uses, before any product multiplies the work."""
    x, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    if not axes:
        return term
    total = reductions.sum(_widened(x) if x.dtype.is_float else x, axes)
    return _Term(total, tuple(label for label in labels if label in kept))


def _widened(x: Tensor) -> Tensor:
    return cast(x, dtypes.accumulator(x.dtype))


def _cheapest_pair(terms: Sequence[_Term], sizes: Mapping[str, int]) -> Shape:
    """The fewest multiplications. An outer product only makes later ones dearer, so it waits."""

    def cost(pair: Shape) -> tuple[bool, int]:
        a, b = (set(terms[n].labels) for n in pair)
        return bool(a and b) and a.isdisjoint(b), prod(sizes[label] for label in a | b)

    return min(combinations(range(len(terms)), 2), key=cost)


def _arranged(term: _Term, groups: Sequence[Sequence[str]]) -> Tensor:
    """With one axis for each group of labels. A label that the term lacks has the size 1."""
    x, labels = term
    own = [[labels.index(label) for label in group if label in labels] for group in groups]
    shape = tuple(prod(x.shape[axis] for axis in axes) for axes in own)
    return reshape(permute(x, tuple(axis for axes in own for axis in axes)), shape)


def _contracted(
    a: _Term, b: _Term, kept: Collection[str], sizes: Mapping[str, int], dtype: DType
) -> _Term:
    inner = [label for label in a.labels if label not in kept]
    batch = [label for label in a.labels if label in kept and label in b.labels]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = (*batch, *rows, *columns)
    if not inner:
        left, right = (_arranged(term, [(label,) for label in labels]) for term in (a, b))
        if not left.dtype is right.dtype is dtype:
            left, right = _widened(left), _widened(right)
        return _Term(multiply(left, right), labels)
    # The batch axes stay apart, since merging them might need a copy.
    apart = [(label,) for label in batch]
    left, right = _arranged(a, [*apart, rows, inner]), _arranged(b, [*apart, inner, columns])
    if dtype.is_integer and left.dtype is not right.dtype:
        left, right = _widened(left), _widened(right)
    return _Term(reshape(matmul(left, right, dtype), [sizes[label] for label in labels]), labels)

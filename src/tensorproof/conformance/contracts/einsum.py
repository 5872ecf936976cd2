"""einsum. The reference is NumPy's plain loop over every term, which chooses no order."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, nan, prod
from string import ascii_letters

import numpy as np

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
    ErrorBound,
    Exact,
    Expected,
    Growth,
    unit,
)
from tensorproof.conformance.contracts.common.cases import (
    MANY,
    Case,
    Cases,
    Cell,
    Input,
    case,
    in_layouts,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    Contract,
    ExtraErrors,
    Gradient,
    checks,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    among,
    cancelling,
    constant,
    extremes,
    full_range,
    noise,
    normal,
    sprinkled,
)
from tensorproof.conformance.contracts.common.draft import Draft
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    NUMERIC,
    NUMPY,
    Array,
    Shape,
    accumulator,
    is_float,
    name_of,
    wide,
)
from tensorproof.conformance.contracts.common.intervals import Interval, Rule, multiplied

_FORMS: dict[str, tuple[str, tuple[Shape, ...]]] = {
    "matmul": ("ij,jk->ik", ((5, 67), (67, 7))),
    "scores": ("bqhd,bkhd->bhqk", ((2, 5, 3, 9), (2, 7, 3, 9))),
    "two-inner-axes": ("aij,jbi->ba", ((3, 5, 7), (7, 4, 5))),
    "implicit": ("ba,cB", ((3, 2), (4, 5))),
    "dot": ("i,i", ((259,), (259,))),
    "rows-by-rows": ("ij,ij->i", ((5, 19), (5, 19))),
    "elementwise": ("ij,ji->ij", ((5, 19), (19, 5))),
    "scaled": (",ij->ji", ((), (3, 5))),
    "summed-first": ("ia,bi->i", ((5, 19), (7, 5))),
    "transpose": ("ijk -> kij", ((3, 5, 7),)),
    "total": ("ij->", ((19, 37),)),
    "trace": ("ii", ((19, 19),)),
    "diagonals": ("ijiki->ki", ((3, 2, 3, 4, 3),)),
    "diagonal-times": ("iij,jk->ik", ((4, 4, 5), (5, 3))),
    "ellipsis": ("...ij,...jk->...ik", ((2, 1, 3, 5), (4, 5, 3))),
    "implicit-ellipsis": ("i...j,j...", ((3, 2, 4, 5), (5, 4))),
    "size-one-broadcasts": ("ij,jk->ik", ((3, 1), (5, 4))),
    "chain": ("ij,jk,kl,l->i", ((5, 7), (7, 9), (9, 11), (11,))),
    "bilinear": ("bi,bj,oij->bo", ((3, 5), (3, 7), (4, 5, 7))),
    "shared-by-three": ("ti,tj,t->ij", ((19, 3), (19, 4), (19,))),
}


def _einsum(subscripts: str, *operands: Array) -> Expected:
    dtype = name_of(operands[0])
    if not is_float(operands[0]):
        # uint64 arithmetic is exact modulo 2^64, which is all that a wrapping result keeps.
        total = np.einsum(subscripts, *(x.astype(np.uint64) for x in operands))
        return Exact(np.asarray(total).astype(NUMPY[accumulator(dtype)]))
    factors = [wide(x) for x in operands]

    def error(c: Growth) -> Array:
        size = np.einsum(subscripts, *map(np.abs, factors))
        n = np.einsum(subscripts, *map(np.ones_like, factors)) + len(factors) - 1
        # What a partial product loses to underflow, the later factors multiply.
        peaks = sorted(np.abs(x[np.isfinite(x)]).max(initial=1) for x in factors)
        return np.asarray(c(n) * (unit(dtype) * size + c.underflow(dtype) * prod(peaks[1:])))

    return Bounded(np.asarray(np.einsum(subscripts, *factors)), dtype, error)


def _spelt_out(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str, str]:
    """A letter for each axis of each operand and of the result, and the letters still free."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    free, terms = "".join(c for c in ascii_letters if c not in subscripts), left.split(",")
    hidden = [
        len(shape) - len(t.replace("...", "")) for t, shape in zip(terms, shapes, strict=True)
    ]
    batch, free = free[: max(hidden)], free[max(hidden) :]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", batch), free


def _transposed(subscripts: str, shapes: Sequence[Shape], position: int) -> Callable[..., Array]:
    """From the result's gradient and the other operands to that of the one at `position`."""
    terms, output, free = _spelt_out(subscripts, shapes)
    own = terms.pop(position)
    # Each axis is tied to its letter by an identity matrix, which also places a diagonal.
    ties = [letter + fresh for letter, fresh in zip(own, free, strict=False)]
    spelt = f"{','.join([output, *terms, *ties])}->{free[: len(own)]}"
    identities = [np.eye(n) for n in shapes[position]]
    return lambda *others: np.einsum(spelt, *others, *identities, optimize="greedy")


def _plain(subscripts: str, *operands: Interval) -> Interval:
    """In any order: each partial result is an operand of the next product."""
    shapes = [x.shape for x in operands]
    terms, output, _ = _spelt_out(subscripts, shapes)
    # An axis of size 1 is broadcast, so it shares its letter with no other operand.
    terms = [
        "".join(c for c, n in zip(t, s, strict=True) if n != 1)
        for t, s in zip(terms, shapes, strict=True)
    ]
    everywhere = output + "".join("".join(set(term)) for term in terms)
    summed_first = sum(any(everywhere.count(c) == 1 for c in term) for term in terms)
    partials = len(terms) - 2 + summed_first if len(terms) > 1 else 0

    def product(function: Callable[..., Array], partials: int, *factors: Interval) -> Interval:
        result, form = multiplied(function, *factors), factors[0].roundings.operands
        if form is None or not partials:
            return result
        radius = result.radius(result.ends)
        size = function(*(np.abs(x.value) for x in factors)) + radius
        return result.step(result.value, radius + ((1 + form.unit) ** partials - 1) * size)

    def back(n: int) -> Rule:
        others = (*operands[:n], *operands[n + 1 :])
        # An eager library may multiply element by element, and sum the gradient afterwards.
        more = bool(others) and operands[n].roundings.results is not None
        return lambda g: product(_transposed(subscripts, shapes, n), partials + more, g, *others)

    result = product(partial(np.einsum, subscripts), partials, *operands)
    return result.through(*((x, back(n)) for n, x in enumerate(operands)))


def _call(cell: Cell, name: str, subscripts: str, *shapes: Shape, fill: Fill = full_range) -> Case:
    return case(name, subscripts, *(Input(cell.dtype, shape, fill) for shape in shapes))


def _form(cell: Cell, form: str, name: str = "", fill: Fill = full_range) -> Case:
    subscripts, shapes = _FORMS[form]
    return _call(cell, f"{name}-{form}" if name else form, subscripts, *shapes, fill=fill)


def _values(cell: Cell) -> Cases:
    yield from (_form(cell, form) for form in _FORMS)
    if cell.dtype in FLOATS:
        # Each shows a partial result that was rounded to 16 bits.
        terms, ones = (
            Input(cell.dtype, (600, 4), cancelling(0)),
            Input(cell.dtype, (4,), constant(1)),
        )
        yield case(
            "cancelling-sums", "ij,i->", terms, Input(cell.dtype, (600,), constant(1))
        ).exact()
        yield case(
            "cancelling-products", "ij,j,i->", terms, ones, Input(cell.dtype, (600,), constant(1))
        ).exact()


def _contiguity(cell: Cell) -> Cases:
    yield from in_layouts(_form(cell, "trace"))
    if cell.dtype in ("int32", "float32"):
        yield from in_layouts(_form(cell, "two-inner-axes"))


def _overflow(cell: Cell) -> Cases:
    fill = normal(20) if cell.dtype in FLOATS else among(extremes(cell.dtype))
    yield from (_form(cell, form, "large", fill) for form in ("trace", "summed-first", "chain"))
    if cell.dtype in FLOATS:
        large, small = (Input(cell.dtype, (3, 3), constant(size)) for size in (512, 2**-10))
        yield case("past-65504-on-the-way", "ij,jk,kl->il", large, large, small).exact()


def _special(cell: Cell) -> Cases:
    yield _call(cell, "no-terms", "ij,jk->ik", (3, 0), (0, 4))
    yield _call(cell, "no-rows", "ij,jk->ik", (0, 3), (3, 4))
    yield _call(cell, "empty-trace", "ii", (0, 0))
    yield _call(cell, "ones-only", "ii,i->i", (1, 1), (1,))
    yield _call(cell, "0d", "->", ())
    if cell.dtype in FLOATS:
        odd = sprinkled(noise, (nan, inf, -inf), 0.01)
        yield from (_form(cell, form, "not-finite", odd) for form in ("matmul", "diagonals"))


def _errors(cell: Cell) -> Cases:
    mistakes = {
        "too-few-operands": "ij,jk,kl",
        "too-few-letters": "i,jk",
        "not-a-letter": "i1,1k",
        "sizes-differ": "ij,ik",
        "unequal-diagonal": "ii,jk",
        "unknown-output": "ij,jk->z",
        "repeated-output": "ij,jk->ii",
        "two-ellipses": "......j,jk",
        "dropped-ellipsis": "...j,jk->k",
    }
    for name, subscripts in mistakes.items():
        yield _call(cell, name, subscripts, (3, 4), (4, 5)).raises(ValueError)
    x = Input(cell.dtype, (3,))
    yield case("mixed", "i,i", x, Input(neighbour(cell.dtype, NUMERIC), (3,))).raises(TypeError)
    yield case("bool", "i", Input("bool", (3,))).raises(TypeError)
    yield case("no-subscripts", x, x).raises(TypeError)


def _gradient_cases(cell: Cell) -> Cases:
    yield _call(cell, "batched", "bij,kjb->ibk", (2, 2, 3), (2, 3, 2))
    yield _call(cell, "diagonal-and-sum", "iia,ib->i", (2, 2, 2), (2, 3))
    yield _call(cell, "outer-and-broadcast", "ij,ik->jik", (1, 3), (2, 2))
    yield _call(cell, "chain", "ij,jk,k->i", (2, 3), (3, 2), (2,))
    yield _call(cell, "many-rows", "ij,j->i", (MANY, 2), (2,)).holding(0)
    yield _call(cell, "tiled", "ij,kj->ik", (131, 35), (133, 35)).large()
    yield _call(cell, "deep", "bij,bjk->bik", (2, 3, 131), (2, 131, 133)).large()
    yield _call(cell, "many-batches", "bij,bjk->bik", (131, 2, 3), (131, 3, 2)).large()


def _cancellation(g: Array, subscripts: str, *operands: Array) -> ExtraErrors:
    """A derivative is itself a sum, whose terms may cancel. The op is linear in each operand."""
    sizes = [np.abs(wide(x)) for x in operands]

    def term(position: int) -> ErrorBound:
        pull = _transposed(subscripts, [x.shape for x in sizes], position)
        others = [np.abs(wide(g)), *sizes[:position], *sizes[position + 1 :]]
        return lambda c: (
            c(pull(*map(np.ones_like, others)) + len(sizes)) * unit(name_of(g)) * pull(*others)
        )

    return [(x, term(position)) for position, x in enumerate(operands)]


def _fuzz(draft: Draft) -> Case:
    choose, letters = draft.choose, "ijkLm"
    sizes = dict(zip(letters, choose.sizes(*letters, scale=0.25), strict=True))
    batch = tuple(
        choose.number(f"batch{n}", 1, 3) for n in range(choose.number("batches", 0, 2, 0.3))
    )
    kinds = values.FINITE if draft.cell.dtype in FLOATS else None
    terms, operands = [], []
    for name in "xyzu"[: choose.number("operands", 1, 4)]:
        rank = choose.number(f"{name}.rank", 0, 3)
        own = "".join(choose.pick(f"{name}.axis{axis}", letters) for axis in range(rank))
        shape = (*draft.narrowed(name, batch), *(sizes[letter] for letter in own))
        terms.append("..." * bool(batch) + own)
        operands.append(draft.tensor(name, shape, kinds))
    subscripts = ",".join(terms)
    if not choose.flag("implicit", 0.25):
        used = [letter for letter in letters if letter in subscripts]
        order = draft.permutation("output", len(used))[: choose.number("kept", 0, len(used))]
        subscripts += "->" + "".join(used[n] for n in order) + "..." * bool(batch)
    return draft.bounded(case("", subscripts, *operands))


CONTRACTS = (
    Contract(
        "einsum",
        NUMERIC,
        _einsum,
        checks(_values, _contiguity, _overflow, _special, _errors),
        fuzz=_fuzz,
        gradient=Gradient(_gradient_cases, is_linear=True, cancellation=_cancellation),
        formulas=[_plain],
    ),
)

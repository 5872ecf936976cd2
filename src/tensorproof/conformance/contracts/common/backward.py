"""What the backward ops share. Each takes the result's gradient, then its op's arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.bounds import (
    Bounded,
)
from tensorproof.conformance.contracts.common.cases import (
    Arguments,
    Case,
    Cases,
    Cell,
    Input,
    Variant,
    case,
    neighbour,
)
from tensorproof.conformance.contracts.common.contract import (
    Cancellation,
    ExtraErrors,
    Formula,
)
from tensorproof.conformance.contracts.common.data import (
    Fill,
    integers,
    planted,
)
from tensorproof.conformance.contracts.common.draft import (
    Draft,
)
from tensorproof.conformance.contracts.common.dtypes import (
    FLOATS,
    INTEGERS,
    SIGNED,
    Array,
    Shape,
    limits,
)
from tensorproof.conformance.contracts.common.intervals import Interval, pulled_back


def with_gradient(forward: Case, gradient: Input) -> Case:
    """The backward op's case for a call of the forward op."""
    args, kwargs = forward.inputs.args, forward.inputs.kwargs
    return replace(forward, inputs=Arguments((gradient, *args), kwargs))


def unfit_gradients(sound: Case) -> Cases:
    """The call with a gradient of another shape, and of another dtype, than the result's."""
    gradient, *others = sound.inputs.args
    longer = Input(gradient.dtype, (2, *gradient.shape))
    mixed = Input(neighbour(gradient.dtype, FLOATS), gradient.shape)
    yield case("other-shape", longer, *others, **sound.inputs.kwargs).raises(ValueError, "gradient")
    yield case("other-dtype", mixed, *others, **sound.inputs.kwargs).raises(TypeError)


def stray_indices(cell: Cell, make: Callable[[str, Fill], Case]) -> Cases:
    """Calls on an axis of 5 entries, whose last index lies outside it."""
    index = str(cell.index_dtype)
    for value in (5, -1 if index in SIGNED else limits(index)[1]):
        yield make(f"index_{value}", planted(integers(0, 4), -1, value)).raises(IndexError, value)


def every_index(dtype: str) -> list[Variant]:
    return [Variant(index_dtype=index) for index in INTEGERS]


def fuzz_backward(draft: Draft, forward: Case, result: Shape) -> Case:
    return draft.bounded(with_gradient(forward, draft.tensor("gradient", result, values.FINITE)))


def as_in_backward(reference: Callable[..., Bounded]) -> Cancellation:
    """The bound of an op's own backward op, for its first operand. The value is not taken."""

    def cancellation(g: Array, x: Array, *others: object, **options: object) -> ExtraErrors:
        return [(x, reference(g, x, *others, **options).error)]

    return cancellation


def backward_of(formulas: Sequence[Formula], operands: int = 1) -> list[Formula]:
    """A backward op's formulas: the gradients of its op's, for that op's first few operands."""

    def of(formula: Formula) -> Formula:
        def backward(g: Interval, *args: Interval, **options: object) -> list[Interval]:
            result = formula(*args, **options)
            assert isinstance(result, Interval)
            return pulled_back(result, g.reshape(result.shape), args[:operands])

        return backward

    return [*map(of, formulas)]

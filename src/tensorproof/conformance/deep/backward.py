"""Random calls of the optimizer, and of the backward ops by way of their forward ops' calls."""

from collections.abc import Callable

from tensorproof.conformance.contracts.backward import with_gradient
from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.cases import Case, case
from tensorproof.conformance.contracts.common.data import uniform
from tensorproof.conformance.contracts.common.draft import MOST_AXES, Draft
from tensorproof.conformance.contracts.common.dtypes import Shape
from tensorproof.conformance.deep import computing


def _backward(draft: Draft, forward: Case, result: Shape) -> Case:
    return draft.bounded(with_gradient(forward, draft.tensor("gradient", result, values.FINITE)))


def _activation(draft: Draft) -> Case:
    shape, _ = draft.shape()
    tanh_form = draft.cell.op == "gelu_backward" and draft.choose.flag("tanh", 0.5)
    options = {"approximate": True} if tanh_form else {}
    return _backward(draft, case("", draft.tensor("x", shape), **options), shape)


def _norm(draft: Draft) -> Case:
    forward = computing.GENERATORS["rms_norm"](draft)
    return _backward(draft, forward, forward.inputs.args[0].shape)


def _cross_entropy(draft: Draft) -> Case:
    forward = computing.GENERATORS["cross_entropy"](draft)
    is_reduced = forward.inputs.kwargs["reduction"] != "none"
    return _backward(draft, forward, () if is_reduced else forward.inputs.args[1].shape)


def _attention(draft: Draft) -> Case:
    forward = computing.GENERATORS["attention"](draft)
    q, _, v = forward.inputs.args
    return _backward(draft, forward, (*q.shape[:3], v.shape[3]))


def _index_select(draft: Draft) -> Case:
    shape, (length,) = draft.shape("length", ranks=range(1, MOST_AXES), least=1, scale=0.1)
    axis = draft.axis(len(shape))
    index = draft.tensor("index", (shape[axis],), values.positions(length), draft.cell.index_dtype)
    return _backward(draft, case("", index, length, axis=axis), shape)


def _adamw(draft: Draft) -> Case:
    (shape, _), choose, moments = draft.shape(), draft.choose, draft.cell.with_dtype
    return case(
        "",
        draft.tensor("parameter", shape, values.SUMMABLE),
        draft.tensor("gradient", shape, values.SUMMABLE),
        draft.tensor("first", shape, values.FINITE, moments),
        draft.tensor(
            "second", shape, {"positive": uniform(0, 4), "slight": uniform(0, 1e-6)}, moments
        ),
        10.0 ** -choose.number("rate", 0, 6),
        choose.number("step", 1, 5000, 0.7),
        betas=(1 - 0.1 ** choose.number("beta1", 0, 2), 1 - 0.1 ** choose.number("beta2", 0, 4)),
        decay=choose.number("decay", 0, 3) / 10,
        gradient_scale=0.3 if choose.flag("scaled", 0.5) else None,
    )


GENERATORS: dict[str, Callable[[Draft], Case]] = {
    "index_select_backward": _index_select,
    "silu_backward": _activation,
    "gelu_backward": _activation,
    "cross_entropy_backward": _cross_entropy,
    "rms_norm_backward": _norm,
    "layer_norm_backward": _norm,
    "attention_backward": _attention,
    "adamw": _adamw,
}

"""Random calls of the ops on quantized matrices."""

from collections.abc import Callable
from math import prod
from typing import Any

from tensorproof.conformance.contracts.common import values
from tensorproof.conformance.contracts.common.cases import Case, Input, case
from tensorproof.conformance.contracts.common.data import any_bits, constant
from tensorproof.conformance.contracts.common.draft import Draft
from tensorproof.conformance.contracts.quantized_cases import GROUPS

# Random words count as noise, so that they leave a case the tighter bound.
_CODES: values.Kinds = {"top": constant(2**32 - 1), "zeros": constant(0), "noise": any_bits}


def _matrix(draft: Draft, rows: int, size: int, dtype: str) -> tuple[int, list[Input], Any]:
    """The width, which is `size` rounded up to whole groups, the operands and the options."""
    bits = 8 if draft.choose.flag("8-bit", 0.5) else 4
    group = GROUPS[draft.choose.number("group", 0, len(GROUPS) - 1)]
    groups = -(-size // group)
    draft.choose.afford(rows * groups * group)
    roles = ("scales", "biases") if draft.choose.flag("biased", 0.5) else ("scales",)
    operands = [
        draft.tensor("codes", (rows, groups * group * bits // 32), _CODES, "uint32"),
        *(draft.tensor(role, (rows, groups), values.SUMMABLE, dtype) for role in roles),
    ]
    target = {"out_dtype": draft.cell.to_dtype} if draft.cell.to_dtype else {}
    return groups * group, operands, {"bits": bits, **target}


def _matmul(draft: Draft) -> Case:
    batch, (k, n) = draft.shape("k", "n", ranks=range(4), scale=24)
    draft.choose.afford(prod(batch) * n)
    width, matrix, options = _matrix(draft, n, k, draft.cell.with_dtype or draft.cell.dtype)
    if draft.choose.flag("int8", 0.5):
        options["activation_bits"] = 8
    x = draft.tensor("x", (*batch, width), values.SUMMABLE)
    return draft.bounded(case("", x, *matrix, **options))


def _select(draft: Draft) -> Case:
    picks, (rows, k) = draft.shape("rows", "k", ranks=range(4), least=1)
    width, matrix, options = _matrix(draft, rows, k, draft.cell.dtype)
    draft.choose.afford(prod(picks) * width)
    index = draft.tensor("index", picks, values.positions(rows), draft.cell.index_dtype)
    return case("", index, *matrix, **options)


GENERATORS: dict[str, Callable[[Draft], Case]] = {
    "quantized_matmul": _matmul,
    "quantized_select": _select,
}

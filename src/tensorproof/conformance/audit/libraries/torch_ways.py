"""What PyTorch's refusals mean, and where it has a convention of its own."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorproof.conformance.audit.causes import Cause, Convention, missing
from tensorproof.conformance.audit.evidence import Evidence
from tensorproof.conformance.matrix.judge import Trial


def _causal_from_the_top_left(e: Evidence) -> Any:
    if not e.option("causal"):
        return False
    q, k, _ = e.arguments.args
    if q.shape[2] == k.shape[2]:
        return False
    options = {**e.arguments.kwargs, "causal": False, "mask": np.tri(q.shape[2], k.shape[2]) > 0}
    other = Trial(e.trial.cell, e.trial.case, replace(e.trial.arguments, kwargs=options))
    seen = Evidence(other, e.outputs, e.number)
    return seen.meets(seen.expected) | seen.within_16_bit_steps()


def _another_tie(e: Evidence) -> Any:
    """Each position is another one, and holds the value that belongs in its place."""
    axis = e.option("axis", -1)
    positions = np.asarray(e.outputs[1])
    if e.number == 0 or not ((positions >= 0) & (positions < e.x.shape[axis])).all():
        return False
    got, wanted = (np.take_along_axis(e.x, chosen, axis) for chosen in (positions, e.wanted))
    are_distinct = (np.diff(np.sort(positions, axis), axis=axis) != 0).all()
    return are_distinct & ((got == wanted) | (got != got) & (wanted != wanted))


NO_AXES = Convention(
    "an empty list of axes reduces them all",
    "PyTorch reads `dim=()` as every axis. The contract reads it as none, as NumPy does.",
    ("sum", "mean", "var", "max", "min"),
    lambda e: e.option("axis") == () and e.output.size == 1,
    any_shape=True,
)

CONVENTIONS = (
    NO_AXES,
    Convention(
        "a causal mask starts at the top left",
        "As documented, the first query sees the first key. In the contract the last query sees "
        "the last key, which is what decoding over a cache needs.",
        ("attention",),
        _causal_from_the_top_left,
    ),
    Convention(
        "topk breaks ties in any order",
        "As documented, the indices of tied elements are not stable. The contract takes the first.",
        ("topk",),
        _another_tie,
    ),
)


_CONVERT = "Indices of another integer dtype must be converted first."
_OUT_OF_REACH = missing(
    "{op} refuses numbers near the ends of 64 bits",
    "A Python integer that fits the tensor's dtype overflows on its way in.",
)

REFUSALS = {
    r"not implemented for 'UInt(16|32|64)'": missing(
        "many ops have no kernel for uint16, uint32 or uint64", "It raises NotImplementedError."
    ),
    r"not implemented for 'Bool'|does not support bool": missing(
        "some ops have no kernel for bool", "It raises an error that names the dtype."
    ),
    r"Expected dtype int32( or |/)int64 for index": missing(
        "{op} takes 2 of 8 index dtypes: int32 and int64", _CONVERT
    ),
    "dtype of indices should be Long": missing("{op} takes 1 of 8 index dtypes: int64", _CONVERT),
    "expected target dtype to be Long|expected scalar type Long": missing(
        "{op} takes int64 targets, and uint8 only for a matrix of logits", _CONVERT
    ),
    "(?i)have (the )?same dtype|expected scalar type|mixed dtype|attn_mask dtype": missing(
        "{op} refuses some mixes of float dtypes", "The operands must be converted first."
    ),
    r"aten::b?mm\.dtype": missing(
        "matmul has no output dtype", "`mm` and `bmm` take one, and have no kernel on this device."
    ),
    "step must be greater than zero": missing(
        "a slice cannot step backwards", "PyTorch has no negative strides; `flip` copies."
    ),
    "Negative strides|cannot be represented as a SymInt": missing(
        "a slice with a very large step is refused", "The step times the stride overflows."
    ),
    "too big to convert|without overflow|negative int to unsigned|Overflow when": _OUT_OF_REACH,
    "ZeroDivisionError": Cause(
        "differs",
        "integer division by zero is refused",
        "It has no answer, and PyTorch raises an error on the CPU. The contract gives 0.",
    ),
    "inconsistent with step sign": Cause(
        "differs",
        "a range that runs against its step is refused",
        "The contract gives an empty tensor, as NumPy does.",
    ),
}

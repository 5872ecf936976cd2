"""Where a contract stops: the inputs for which docs/ops/contract.md promises less, or nothing.

The matrix's cases are built to stay inside, or say that they do not. A program's values come with
no such label, so it is worked out from them. Each test here errs towards excusing the op.
"""

from collections.abc import Callable
from math import log2, prod

import numpy as np

from tensorproof.conformance.contracts.attention_scores import visibility
from tensorproof.conformance.contracts.block_layouts import largest_factor
from tensorproof.conformance.contracts.common.dtypes import FORMATS, Array, is_float, wide
from tensorproof.conformance.matrix.actual_references import Named
from tensorproof.kernels.dispatch import Call


def _along_axis(named: Named) -> int:
    return int(named["x"].size if named["axis"] is None else named["x"].shape[named["axis"]])


def _positions(named: Named) -> int:
    return _along_axis(named) - int(named["values"].shape[named["axis"]]) + 1


_COUNT_EXPERTS = ("expert_matmul_backward", "quantized_expert_matmul", "block_expert_matmul")
INDEX_LIMITS: dict[str, Callable[[Named], int]] = {
    **dict.fromkeys(("index_select", "take", "take_along_axis", "index_add"), _along_axis),
    **dict.fromkeys(("write", "slice_update"), _positions),
    **dict.fromkeys(("cross_entropy", "cross_entropy_backward"), lambda n: n["logits"].shape[-1]),
    **dict.fromkeys(("attention", "attention_backward"), lambda n: n["k"].shape[2] + 1),
    "index_select_backward": lambda named: named["length"],
    "expert_matmul": lambda named: len(named["weights"]),
    **dict.fromkeys(_COUNT_EXPERTS, lambda named: named["num_experts"]),
    "one_hot": lambda named: named["num_classes"],
    "quantized_select": lambda named: len(named["codes"]),
    "block_select": lambda named: len(named["blocks"]),
}
"""For each op that takes indices, the first that is too large."""

_DEGREES = {
    **dict.fromkeys(("sum", "cumsum", "mean", "index_add", "index_select_backward"), 1),
    **dict.fromkeys(("cross_entropy", "rope", "matmul", "quantized_matmul", "attention"), 1),
    "block_matmul": 1,
    **dict.fromkeys(("expert_matmul", *_COUNT_EXPERTS), 1),
    **dict.fromkeys(("cross_entropy_backward", "silu_backward", "gelu_backward"), 1),
    **dict.fromkeys(("var", "std", "rms_norm", "layer_norm", "adamw", "attention_backward"), 2),
    **dict.fromkeys(("rms_norm_backward", "layer_norm_backward"), 2),
    **dict.fromkeys(("causal_conv1d", "causal_conv1d_backward"), 1),
    **dict.fromkeys(("gated_delta_rule", "gated_delta_rule_backward"), 2),
}
"""The ops that may overflow on the way, and the highest power of an operand in their terms."""
_LARGEST_CODE = 255


def stray_index(call: Call, named: Named) -> str | None:
    """What the op must refuse with an IndexError, if anything."""
    if call.index_parameter is None or (indices := named[call.index_parameter]) is None:
        return None
    limit = INDEX_LIMITS[call.op](named)
    strays = indices[(indices < 0) | (indices >= limit)].tolist()
    value = next((value for value in strays if value != named.get("ignore_index")), None)
    return None if value is None else f"{value} in `{call.index_parameter}` is outside [0, {limit})"


def _floats(named: Named) -> dict[str, Array]:
    return {name: x for name, x in named.items() if isinstance(x, np.ndarray) and is_float(x)}


def _peak(x: Array) -> float:
    sizes = np.abs(wide(x))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _accumulator(call: Call) -> str:
    """The narrowest that the op may use."""
    return "float64" if call.dtype.name == "float64" else "float32"


def _partial_product_may_leave(x: Array, axis: int | tuple[int, ...] | None, dtype: str) -> bool:
    """The extreme groupings take all the factors above 1, or all those below."""
    sizes, form = np.abs(wide(x)), FORMATS[dtype]
    logs = np.log2(sizes, out=np.zeros_like(sizes), where=np.isfinite(sizes) & (sizes > 0))
    highest, lowest = np.maximum(logs, 0).sum(axis), np.minimum(logs, 0).sum(axis)
    return bool(np.any((highest >= log2(form.largest)) | (lowest < log2(form.smallest_normal))))


def _state_may_grow(k: Array, log_decay: Array, beta: Array) -> bool:
    overlap = wide(beta) * (wide(k) ** 2).sum(-1).repeat(beta.shape[1] // k.shape[1], 1)
    return bool(np.any((wide(log_decay) > 0) | (np.abs(1 - overlap) > 1)))


def may_overflow(call: Call, named: Named) -> bool:
    """Whether a value on the way can leave the accumulator, so that NaN or inf is an answer."""
    if call.op == "prod" and is_float(named["x"]):
        return _partial_product_may_leave(named["x"], named["axis"], _accumulator(call))
    if call.op not in _DEGREES:
        return False
    form, floats = FORMATS[_accumulator(call)], _floats(named)
    if "norm" in call.op and named["eps"] < form.smallest_normal:
        return True
    if "log_decay" in floats and _state_may_grow(
        named["k"], floats.pop("log_decay"), named["beta"]
    ):
        return True
    added = sum(_peak(floats.pop(name)) for name in ("mask", "sinks") if name in floats)
    factors = [max(_peak(x), 1.0) for x in floats.values()] * _DEGREES[call.op]
    factors.append(max(abs(named.get("scale") or 1), 1))
    factors.append(_LARGEST_CODE if "codes" in named else 1)
    if "blocks" in named:
        factors.append(largest_factor(named["blocks"], named["scales"], named["format"]))
    terms = max(spec.size for spec in call.operands)
    return 4.0 * terms * prod(factors) + added >= form.largest


def why_undefined(call: Call, named: Named) -> str | None:
    """Why the contract has no one answer for these inputs. None if it has."""
    floats = _floats(named)
    if call.op.startswith("attention"):
        sizes = named["q"].shape[2], named["k"].shape[2]
        _, is_live = visibility(*sizes, named["causal"], named["key_length"], named["window"])
        floats |= {name: np.where(is_live, wide(floats[name]), 0.0) for name in "kv"}
        if not all(np.isfinite(floats[name]).all() for name in "qkv"):
            return "a query, or a live key or value, is not finite"
    if "log_decay" in floats:  # It may be -inf, or as good as that.
        floats["log_decay"] = np.maximum(wide(floats["log_decay"]), -1000)
    if call.op.endswith(("_backward", "_norm", "adamw", "delta_rule")):
        defined = ("x",) if call.op.endswith("_norm") else ("mask", "sinks")
        for name, x in floats.items():
            if name not in defined and not np.isfinite(x).all():
                return f"`{name}` is not finite"
    if call.op == "adamw" and named["step"] < 1:
        return "`step` is below 1"
    if call.op in _DEGREES and call.op != "matmul":
        form = FORMATS[_accumulator(call)]
        for name, x in floats.items():
            if _peak(x) > form.largest:
                return f"`{name}` does not fit the accumulator"
    return None

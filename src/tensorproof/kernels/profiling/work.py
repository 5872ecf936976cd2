"""The bytes that a kernel touches, and the operations of its products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorproof.kernels.capturing.groups import FUSED, TARGET
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.plan import Plan
from tensorproof.kernels.spec import Spec

# Each reads from these operands only the rows or the elements that it returns.
_GATHERED = {
    "index_select": ("x",),
    "take": ("x",),
    "take_along_axis": ("x",),
    "quantized_select": ("codes", "scales", "biases"),
    "block_select": ("blocks", "scales"),
}


class Work(NamedTuple):
    bytes: int
    """Read or written, each once. A kernel's own temporaries are not among them."""
    flops: int
    """Of matrix products. Other arithmetic is held to the bandwidth alone."""


def work_of(plan: Plan, key_lengths: Sequence[int] | None = None) -> Work:
    """`key_lengths` are the live keys in each batch row of an attention: by default, all."""
    call = plan.call
    operands = dict(zip(call.names, call.operands, strict=True))
    if call.op == "write":
        return Work(_stored_bytes(operands["values"]) + operands["values"].nbytes, 0)
    if plan.is_view or plan.kernel is None or not any(spec.size for spec in call.outputs):
        return Work(0, 0)
    shares: dict[str, float] = {}
    flops = 0
    if call.op in ("matmul", "quantized_matmul", "block_matmul"):
        flops = 2 * call.output.size * call.operands[0].shape[-1]
    elif call.op.endswith("expert_matmul"):
        flops = 2 * call.output.size * call.operands[0].shape[-1]
        # Which experts are in use is not known here: each choice counts as another, up to all.
        count = call.attributes.get("num_experts") or operands["weights"].shape[0]
        stacks = operands.keys() - {"x", "experts"}
        shares = dict.fromkeys(stacks, min(operands["experts"].size / max(count, 1), 1))
    elif call.op == "expert_matmul_backward":
        flops = 2 * operands["gradient"].size * operands["x"].shape[-1]
    elif call.op in ("attention", "attention_backward"):
        q, k, v = (operands[name] for name in "qkv")
        batch, _, keys, _ = k.shape
        live = [keys] * batch if key_lengths is None else key_lengths
        queries, causal = q.shape[2], call.attributes["causal"]
        window = call.attributes["window"] or keys
        read_keys = sum(min(n, window + queries - 1) for n in live)
        shares = dict.fromkeys(("k", "v", "mask"), read_keys / max(batch * keys, 1))
        # A window takes from each query what the same query would see of that many keys fewer.
        pairs = q.shape[1] * sum(
            _pairs(queries, n, causal) - _pairs(queries, max(n - window, 0), causal) for n in live
        )
        # The backward pass computes the scores again, and then four gradients.
        of_keys, of_values = (1, 1) if call.op == "attention" else (3, 2)
        flops = 2 * pairs * (of_keys * k.shape[3] + of_values * v.shape[3])
    elif call.op.startswith("gated_delta_rule"):
        # A token recalls, writes and reads. The backward pass has two gradients for each of those,
        # and recalls and writes again.
        products = 3 if call.op == "gated_delta_rule" else 8
        flops = 2 * products * operands["v"].size * operands["k"].shape[3]
    elif call.op == FUSED:
        shares = {TARGET: 0}
    elif call.op in _GATHERED:
        shares = dict.fromkeys(_GATHERED[call.op], _gathered_share(call, operands))
    read = sum(
        round(_stored_bytes(spec) * shares.get(name, 1))
        for name, spec in zip(call.names, call.operands, strict=True)
    )
    return Work(read + sum(spec.nbytes for spec in call.outputs), flops)


def _stored_bytes(spec: Spec) -> int:
    """A broadcast's repeats lie in one place."""
    stepped = (n for n, stride in zip(spec.shape, spec.strides, strict=True) if stride or not n)
    return math.prod(stepped) * spec.dtype.itemsize


def _gathered_share(call: Call, operands: dict[str, Spec]) -> float:
    if call.op in ("quantized_select", "block_select"):
        taken, whole = operands["index"].size, call.operands[1].shape[0]
    else:
        taken, whole = call.output.nbytes, _stored_bytes(operands["x"])
    return min(taken / max(whole, 1), 1)


def _pairs(queries: int, keys: int, causal: bool) -> int:
    """Of a query and a key that it sees. The last query is aligned with the last key."""
    if not causal:
        return queries * keys
    seeing = min(queries, keys)
    return seeing * keys - seeing * (seeing - 1) // 2

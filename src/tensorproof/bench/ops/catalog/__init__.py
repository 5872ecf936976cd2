"""Every public op beside its counterpart in PyTorch, at any shape, or why it has none."""

import difflib
import re

import tensorproof
from tensorproof.bench.ops.catalog import (
    creation,
    elementwise,
    experts,
    layout,
    network,
    recurrence,
    reductions,
)
from tensorproof.bench.ops.catalog.entry import Entry

EVERY_OP = "every"  # since `all` is an op
CATALOG: dict[str, Entry] = {
    entry.op: entry
    for family in (network, experts, recurrence, elementwise, reductions, layout, creation)
    for entry in family.entries()
}

_OTHER_FORMATS = "PyTorch has no public call that reads our codes and scales"
_NO_KEYS = "PyTorch draws from a generator's state, and has no keys"
NO_COUNTERPART = {
    "block_expert_matmul": _OTHER_FORMATS,
    "block_matmul": f"{_OTHER_FORMATS}; --model with a GGUF file times it beside llama.cpp",
    "block_select": _OTHER_FORMATS,
    "quantized_expert_matmul": _OTHER_FORMATS,
    "quantized_matmul": f"{_OTHER_FORMATS}; --model with --bits times it beside llama.cpp",
    "quantized_select": _OTHER_FORMATS,
    "random.key": _NO_KEYS,
    "random.split": _NO_KEYS,
}


def op_named(text: str) -> str:
    """The name as the catalog has it, given `tp.exp`, `Exp` or `normal`."""
    name = re.sub(r"^(tp|tensorproof)\.", "", text.lower())
    if name not in CATALOG and f"random.{name}" in CATALOG | NO_COUNTERPART:
        return f"random.{name}"
    return name


def entry_of(text: str) -> Entry:
    name = op_named(text)
    if name in CATALOG:
        return CATALOG[name]
    if name in NO_COUNTERPART:
        raise ValueError(f"{name} has no counterpart to be timed beside: {NO_COUNTERPART[name]}")
    if name in tensorproof.__all__:
        raise ValueError(
            f"{name} is not an op, and has no counterpart to be timed beside; to time a function "
            "that uses it, call tensorproof.bench.compare"
        )
    leaf = name.rpartition(".")[2]
    by_peer = [op for op, entry in CATALOG.items() if leaf in re.findall(r"\.(\w+)", entry.peer)]
    begun = [op for op in CATALOG if len(leaf) > 2 and op.startswith(leaf)]
    close = by_peer or begun or difflib.get_close_matches(leaf, CATALOG, n=1, cutoff=0.7)
    hint = f"did you mean {close[0]}? " if close else ""
    raise ValueError(f"no benchmark for op {text!r:.60}; {hint}--list shows the ops")

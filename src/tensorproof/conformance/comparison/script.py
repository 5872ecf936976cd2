"""A script that runs one op again, on the operands that it failed on."""

from functools import reduce

import numpy as np

from tensorproof.conformance.comparison.layouts import laid_out
from tensorproof.conformance.contracts.common.dtypes import Array
from tensorproof.conformance.contracts.common.layouts import Broadcast, Permute, Slice, ViewStep
from tensorproof.conformance.matrix.actual_references import Named, contract_name, public_arguments
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.ops.backward_table import BACKWARD_OPS

OPERANDS_FILE = "operands.safetensors"

_SCRIPT = '''"""`{op}` on the operands that it failed on. It exits with 1 until it passes."""

from pathlib import Path

import tensorproof as tp
from tensorproof.conformance import compare
{imports}

def call({names}):
{views}    return {call}


operands = tp.load(Path(__file__).with_name("{file}"))
result = compare(call, **operands, devices={devices!r})
print(result)
raise SystemExit(not result.ok)
'''


class _Name(str):
    """Stands for a tensor among the arguments."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _viewed(text: str, step: ViewStep) -> str:
    match step:
        case Permute(axes):
            return f"tp.permute({text}, {axes})"
        case Slice(axis, start, stop, stride):
            return f"tp.slice({text}, {start}, {stop}, {stride}, axis={axis})"
        case Broadcast(shape):
            return f"tp.broadcast_to({text}, {shape})"
    raise AssertionError(step)


def _call_text(call: Call, named: Named) -> str:
    """In public functions, where one leads to the same kernel."""
    if call.op == "copy":
        return "tp.asarray(x)"
    if call.op == "write":
        return f"tp.Variable(x).write(values, at, {named['axis']})"
    if call.op in ("full", "pad"):
        named = {**named, "value": _Name("value.item()")}
    arguments = public_arguments(call, named)
    keywords = (f"{name}={value!r}" for name, value in arguments.kwargs.items())
    name = (
        f"BACKWARD_OPS[{call.op!r}]" if call.op in BACKWARD_OPS else f"tp.{contract_name(call.op)}"
    )
    return f"{name}({', '.join([*map(repr, arguments.args), *keywords])})"


def script_for(call: Call, named: Named, devices: tuple[str, str]) -> tuple[str, dict[str, Array]]:
    """The script, and what it expects in its file of operands."""
    specs, bases, views = iter(call.operands), {}, []

    def stand_in(name: str, value: object) -> object:
        if isinstance(value, list):
            return [stand_in(f"{name}_{n}", part) for n, part in enumerate(value)]
        if not isinstance(value, np.ndarray):
            return value
        bases[name], steps = laid_out(value, next(specs))
        views.extend([f"    {name} = {reduce(_viewed, steps, name)}\n"] * bool(steps))
        return _Name(name)

    text = _call_text(call, {name: stand_in(name, value) for name, value in named.items()})
    imports = "from tensorproof.kernels.ops.backward_table import BACKWARD_OPS\n"
    script = _SCRIPT.format(
        op=contract_name(call.op),
        imports=imports * (call.op in BACKWARD_OPS),
        names=", ".join(bases),
        views="".join(views),
        call=text,
        file=OPERANDS_FILE,
        devices=devices,
    )
    return script, bases

"""A case as a standalone program in the library's own API."""

import base64
import re
import textwrap
import zlib
from collections.abc import Iterator

import numpy as np

from tensorproof.conformance.audit.adapter import Adapter, Name, along, number, span
from tensorproof.conformance.audit.classify import Diagnosis
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Array, comparable, is_float, name_of
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Operand,
    Permute,
    Slice,
    Squeeze,
    ViewStep,
)
from tensorproof.conformance.matrix.judge import worst_position

_WIDTH = 96
_MOST_LISTED = 512
_MOST_PACKED_BYTES = 2**20
_PACKING = {"base64": "import base64", "zlib": "import zlib", "np": "import numpy as np"}


def script(
    adapter: Adapter, device: str, op: str, arguments: Arguments, heading: str, ending: str
) -> str | None:
    """`ending` looks at `result`. None if the inputs are too large to write down."""
    call = adapter.spell(op, arguments, Operand, lambda x: (name_of(x.values), x.values.shape))
    if sum(x.base.nbytes for x in call.tensors.values() if not _is_constant(x.base)) > (
        _MOST_PACKED_BYTES
    ):
        return None
    lines = [line for name, x in call.tensors.items() for line in _operand(adapter, name, x)]
    body = "\n".join((adapter.choose_device(device), *lines, call.source, ending)).strip()
    known = _PACKING | dict(adapter.imports)
    imports = [line for name, line in known.items() if re.search(rf"(?<![\w.]){name}\.", body)]
    comment = textwrap.wrap(heading, _WIDTH, initial_indent="# ", subsequent_indent="# ")
    return "\n".join((*comment, *imports, "", body, ""))


def ending(diagnosis: Diagnosis) -> str:
    """Lines that show the result, and that fail for as long as its worst element is off."""
    _, e, measure = diagnosis
    if e is None or measure is None:
        return "print(repr(result))"
    result = f"result[{e.number}]" if len(e.outputs) > 1 else "result"
    if not e.has_shape:
        return f"print({result}.shape)\nassert tuple({result}.shape) == {e.wanted.shape}"
    position = worst_position(measure.ratio)
    element = f"{result}[{', '.join(map(str, position))}]" if position else result
    wanted = e.wanted[position].item()
    if wanted != wanted:
        test = "got != got"
    elif measure.bound is None or np.isinf(wanted):
        test = "got == wanted" if e.got[position] != wanted else "repr(got) == repr(wanted)"
    else:
        test = f"abs(got - wanted) <= {np.broadcast_to(measure.bound, e.got.shape)[position]:.3g}"
    got = f"float({element})" if is_float(e.output) else f"{element}.item()"
    show = 'print("got", got, "wanted", wanted)'
    return f"got, wanted = {got}, {number(wanted)!r}\n{show}\nassert {test}"


def _operand(adapter: Adapter, name: str, operand: Operand) -> Iterator[str]:
    yield f"{name} = {_dense(adapter, operand.base)}"
    x = Name(name, name_of(operand.base), operand.base.shape)
    for step in operand.steps:
        yield f"{name} = {_view(adapter, x, step)}"


def _view(adapter: Adapter, x: Name, step: ViewStep) -> str:
    match step:
        case Slice(axis, start, stop, stride):
            return f"{x}[{along(x, axis, span(start, stop, stride))}]"
        case Permute(axes):
            return adapter.calls["permute"](x, axes)
        case Broadcast(shape):
            return adapter.calls["broadcast_to"](x, shape)
        case Squeeze(axis):
            return adapter.calls["squeeze"](x, axis)


def _is_constant(array: Array) -> bool:
    return array.size == 0 or array.tobytes() == array.flat[:1].tobytes() * array.size


def _dense(adapter: Adapter, array: Array) -> str:
    dtype = name_of(array)
    if _is_constant(array) and array.size != 1:
        value = _listed(array.flat[:1]).strip("[]")
        if value in ("", "0", "0.0", "False", "1", "1.0", "True"):
            op = "ones" if value in ("1", "1.0", "True") else "zeros"
            return adapter.calls[op](array.shape, dtype)
        if array.size > 4:
            repeated = adapter.array(f"[{value}] * {array.size}", dtype)
            return repeated if array.ndim == 1 else f"{repeated}.reshape({array.shape})"
    values = _listed(array) if array.size <= _MOST_LISTED else _packed(array)
    source = adapter.array(values, dtype)
    return "\n".join(
        textwrap.wrap(
            source, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
    )


def _listed(array: Array) -> str:
    def text(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return repr(number(value))

    return text(comparable(array).tolist())


def _packed(array: Array) -> str:
    plain = array.astype(np.float32) if name_of(array) == "bfloat16" else array
    code = base64.b64encode(zlib.compress(plain.tobytes())).decode()
    pieces = " ".join(f'"{code[n : n + 88]}"' for n in range(0, len(code), 88))
    unpacked = f"zlib.decompress(base64.b64decode( {pieces} ))"
    return f'np.frombuffer({unpacked}, "{plain.dtype.str}").reshape({array.shape}).tolist()'

"""A case as a standalone program in the library's own API."""

import base64
import re
import textwrap
import zlib
from collections.abc import Iterator
from math import isfinite

import numpy as np

from tensorproof.conformance.audit.adapter import Adapter, Call, Name, along, number, span
from tensorproof.conformance.audit.classify import Diagnosis
from tensorproof.conformance.audit.edits import dense
from tensorproof.conformance.contracts.common.data import stored
from tensorproof.conformance.contracts.common.dtypes import (
    FORMATS,
    Array,
    comparable,
    is_float,
    name_of,
)
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Operand,
    Permute,
    Slice,
    Squeeze,
    ViewStep,
)
from tensorproof.conformance.matrix.judge import Trial, worst_position

_WIDTH = 96
_MOST_LISTED = 512
_MOST_RUNS = 64
_SHORTEST_RUN = 3
_MOST_PACKED_BYTES = 2**20
_VIEWS = {"permute", "broadcast_to", "squeeze"}
_PACKING = {"base64": "import base64", "zlib": "import zlib", "np": "import numpy as np"}


def spelled(adapter: Adapter, trial: Trial) -> Call[Operand]:
    return adapter.spell(
        trial.cell.op,
        trial.arguments,
        Operand,
        lambda x: (name_of(x.values), x.values.shape),
        trial.varied,
    )


def script(adapter: Adapter, device: str, trial: Trial, ending: str) -> str | None:
    """`ending` looks at `result`. None if the inputs are too large to write down."""
    source, tensors = spelled(adapter, trial)
    if trial.varied:
        tensors["cotangent"] = dense(trial.cotangent)
    if sum(x.base.nbytes for x in tensors.values() if not _runs(x.base)) > _MOST_PACKED_BYTES:
        return None
    lines = [line for name, x in tensors.items() for line in _operand(adapter, name, x)]
    body = "\n".join((adapter.choose_device(device), *lines, source, ending)).strip()
    known = _PACKING | dict(adapter.imports)
    imports = [line for name, line in known.items() if re.search(rf"(?<![\w.]){name}\.", body)]
    return "\n".join((*imports, "", body, ""))


def with_heading(text: str, heading: str) -> str:
    comment = textwrap.wrap(heading, _WIDTH, initial_indent="# ", subsequent_indent="# ")
    return "\n".join((*comment, text))


def ending(diagnosis: Diagnosis) -> str | None:
    """Lines that show the result, and that fail for as long as its worst element is off.

    None for a NaN whose payload changed, since a script's numbers carry no payloads.
    """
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
        if np.isnan(e.got[position]):
            return None
        test = "got != got"
    elif measure.bound is None or np.isinf(wanted):
        test = "got == wanted" if e.got[position] != wanted else "repr(got) == repr(wanted)"
    else:
        test = f"abs(got - wanted) <= {np.broadcast_to(measure.bound, e.got.shape)[position]:.3g}"
    got = f"float({element})" if is_float(e.output) else f"{element}.item()"
    show = 'print("got", got, "wanted", wanted)'
    return f"got, wanted = {got}, {number(wanted)!r}\n{show}\nassert {test}"


def _operand(adapter: Adapter, name: str, operand: Operand) -> Iterator[str]:
    if not (adapter.arrays.has_strides and adapter.calls.keys() >= _VIEWS):
        operand = dense(operand.values)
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


def _runs(array: Array) -> list[Array] | None:
    """The stretches of equal elements, if they are few and long."""
    flat = array.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    starts = np.flatnonzero(bits[1:] != bits[:-1]) + 1
    is_brief = len(starts) < _MOST_RUNS and flat.size > _SHORTEST_RUN * (len(starts) + 1)
    return np.split(flat, starts) if is_brief else None


def _dense(adapter: Adapter, array: Array) -> str:
    dtype = name_of(array)
    for op, make in (("zeros", np.zeros_like), ("ones", np.ones_like)):
        if op in adapter.calls and array.size != 1 and array.tobytes() == make(array).tobytes():
            return adapter.calls[op](array.shape, dtype)
    if (array.ndim == 1 or "reshape" in adapter.calls) and (runs := _runs(array)):
        terms = (_listed(run[:1]) + f" * {run.size}" * (run.size > 1) for run in runs)
        source = adapter.array(" + ".join(terms), dtype)
        if array.ndim != 1:
            source = adapter.calls["reshape"](Name(source, dtype, (array.size,)), array.shape)
    else:
        source = adapter.array(_nested(array), dtype)
    return "\n".join(
        textwrap.wrap(
            source, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
    )


def _nested(array: Array) -> str:
    if array.ndim > 1 and len(array) > 1 and array.tobytes() == array[0].tobytes() * len(array):
        return f"[{_nested(array[0])}] * {len(array)}"
    return _listed(array) if array.size <= _MOST_LISTED else _packed(array)


def _listed(array: Array) -> str:
    def text(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return repr(number(_briefest(value, name_of(array)) if isinstance(value, float) else value))

    return text(comparable(array).tolist())


def _briefest(value: float, dtype: str) -> float:
    """The fewest digits that give `value`, even in a library that rounds by way of float32."""
    if dtype == "float64" or not isfinite(value) or (value.is_integer() and abs(value) < 1e9):
        return value
    for digits in range(1, 10):
        brief = float(f"{value:.{digits}g}")
        if abs(brief) <= FORMATS[dtype].largest and all(
            float(stored(x, dtype)) == value for x in (brief, stored(brief, "float32"))
        ):
            return brief
    return value


def _packed(array: Array) -> str:
    plain = array.astype(np.float32) if name_of(array) == "bfloat16" else array
    code = base64.b64encode(zlib.compress(plain.tobytes())).decode()
    pieces = " ".join(f'"{code[n : n + 88]}"' for n in range(0, len(code), 88))
    unpacked = f"zlib.decompress(base64.b64decode( {pieces} ))"
    return f'np.frombuffer({unpacked}, "{plain.dtype.str}").reshape({array.shape}).tolist()'

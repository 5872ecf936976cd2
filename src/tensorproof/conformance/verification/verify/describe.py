"""Faults and tensors as they stand in a report's JSON."""

import math
import platform
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tensorproof import __version__
from tensorproof.conformance.verification.verify.case import Case, dtype_name
from tensorproof.conformance.verification.verify.comparison import Comparison
from tensorproof.conformance.verification.verify.examiner import Fault
from tensorproof.conformance.verification.verify.layouts import contiguous

_PICTURE_SIDE = 64
_VALUES_SHOWN = 8
# JSON has no infinity, so a ratio stops here.
LARGEST_RATIO = 1e30


def ratio(value: float) -> float:
    return float(f"{min(value, LARGEST_RATIO):.3g}")


def fault_json(case: Case, fault: Fault) -> dict[str, Any]:
    inputs = [_tensor(case, name, values) for name, values in case.operands.items()]
    if case.state:
        inputs.append("parameters: varied")
    return {
        "case": case.name,
        "check": fault.check,
        "reason": fault.reason,
        "inputs": inputs,
        "element": fault.comparison and _element(fault.comparison),
        "traceback": fault.raised and _traceback(fault.raised),
    }


def picture(case: Case, comparison: Comparison) -> dict[str, Any] | None:
    """The worst ratio in each cell of a grid over the result, its last axis across."""
    ratios = comparison.ratios
    if not ratios.numel():
        return None
    table = ratios.reshape(1, -1, ratios.shape[-1] if ratios.dim() else 1).clamp(max=LARGEST_RATIO)
    cell = [math.ceil(length / _PICTURE_SIDE) for length in table.shape[1:]]
    pooled = torch.nn.functional.max_pool2d(table, cell, ceil_mode=True)[0]
    return {
        "case": case.name,
        "result": comparison.name,
        "shape": list(ratios.shape),
        "cell": cell,
        "ratios": [[ratio(value) for value in row] for row in pooled.tolist()],
    }


def environment(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "tensorproof": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": f"{device} ({name})",
    }


def _element(comparison: Comparison) -> dict[str, Any]:
    index, places = comparison.worst_index, comparison.wrong.nonzero()
    spans = zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True) if index else ()
    return {
        "result": comparison.name,
        "shape": list(comparison.got.shape),
        "index": list(index),
        "got": _number(comparison.got[index]),
        "wanted": _number(comparison.wanted[index]),
        "bound": f"{float(comparison.bound[index]):.3g}",
        "error_ratio": ratio(comparison.worst),
        "wrong_elements": len(places),
        "wrong_within": [[first, last + 1] for first, last in spans],
    }


def _number(value: Tensor) -> str:
    number = value.item()
    return f"{number:.9g}" if isinstance(number, float | complex) else str(number)


def _tensor(case: Case, name: str, values: Tensor) -> str:
    text, layout = (
        f"{name}: {dtype_name(values.dtype)}{list(values.shape)}",
        case.layout(name, values),
    )
    if layout != contiguous(values.shape):
        text += f", strides {layout.strides}" + f", offset {layout.offset}" * bool(layout.offset)
    if not values.numel() or values.is_complex():
        return text
    low, high = (f"{float(end):.4g}" for end in values.double().aminmax())
    if low == high:
        return f"{text}, all {low}"
    if values.numel() <= _VALUES_SHOWN:
        return f"{text} = {', '.join(f'{v:.6g}' for v in values.double().flatten().tolist())}"
    return f"{text}, from {low} to {high}"


def _traceback(error: BaseException) -> str:
    """Without our own frames, which say nothing of the kernel."""
    trace = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), traceback.__file__.replace("traceback", "contextlib"))
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(ours)]
    return "".join(trace.format())

"""`compare`: running the function on each device."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, is_dataclass
from functools import partial
from math import inf
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.conformance.comparison.distances import differences, tolerance_for
from tensorproof.conformance.comparison.faults import OpFault
from tensorproof.conformance.comparison.layouts import copied_to
from tensorproof.conformance.comparison.rerouting import Rerouter
from tensorproof.conformance.comparison.result import CompareResult, Run, one_sided
from tensorproof.conformance.comparison.rollback import Rollback
from tensorproof.conformance.comparison.trail import Trail
from tensorproof.conformance.matrix.actual import inspect, read
from tensorproof.kernels.capturing.arguments import with_leaves
from tensorproof.kernels.devices import resolve_device
from tensorproof.kernels.interchange import require_readable
from tensorproof.kernels.plan import intercept
from tensorproof.kernels.tensor import as_tensor
from tensorproof.kernels.tree import require_depth

_MIXED_DEVICES = re.compile(
    r"devices differ, (\S+) and (\S+);|is on (\S+), and its gradient is not"
)


@dataclass(frozen=True)
class _Attempt:
    run: Run
    trail: Trail
    findings: Sequence[tuple[str, int]]
    """Each op found suspect or, last, at fault, and how many the function had called by then."""

    @property
    def sound_steps(self) -> int:
        return self.findings[-1][1] if self.run.fault else self.trail.length


def compare(
    fn: Callable[..., object],
    /,
    *inputs: object,
    devices: Sequence[str] | None = None,
    **keywords: object,
) -> CompareResult:
    """Run `fn(*inputs, **keywords)` on two devices, and name the first op that breaks its bound.

    Each op is judged by its contract on the inputs that it really got, so either device may be the
    one at fault. The result also says how far the two devices' outputs are apart.

    Args:
        fn: A function made of ops, or a module. It may take gradients, be captured, write
            variables, and close over tensors on any device. Its variables and modules are left as
            they were.
        inputs: Tensors, arrays, plain values, and nestings of them.
        devices: Two names. By default they are the default device and `numpy`.
    """
    if not callable(fn):
        hint = "; pass its .module" * isinstance(getattr(fn, "module", None), nn.Module)
        raise TypeError(f"compare: needs a function or a module, got a {type(fn).__name__}{hint}")
    names = _two_devices(devices)
    home = _home_among([getattr(fn, "__self__", fn), *inputs, *keywords.values()])
    attempts = []
    for device in names:
        attempt = _attempt(fn, inputs, keywords, device, home or device)
        if home is None and (home := _home_in(attempt.run.error, device)):
            attempt = _attempt(fn, inputs, keywords, device, home)
        attempts.append(attempt)
    return _result(*attempts)


def _two_devices(devices: Sequence[str] | None) -> list[str]:
    if devices is None:
        default = resolve_device(None)
        devices = ("cpu" if default == "numpy" else default, "numpy")
    if isinstance(devices, str) or not isinstance(devices, Sequence) or len(devices) != 2:
        raise ValueError(
            f"compare: `devices` takes two names, such as ('cpu', 'numpy'), and got {devices!r}"
        )
    return list(map(resolve_device, devices))


def _home_among(values: Sequence[object]) -> str | None:
    """The device of a module or a variable, beside which the inputs must lie."""
    for value in values:
        held = next(value.parameters(), None) if isinstance(value, nn.Module) else value
        if isinstance(held, tp.Variable):
            return held.device
    return None


def _home_in(error: Exception | None, device: str) -> str | None:
    """The device of a tensor that the function turned out to close over, or to make there."""
    found = _MIXED_DEVICES.search(str(error)) if isinstance(error, ValueError) else None
    return found and next(name for name in found.groups() if name not in (device, None))


def _placed(device: str, leaf: object) -> object:
    if isinstance(leaf, nn.CacheStep):  # It serves one call.
        leaf = copy(leaf)
        leaf._taken, leaf._shared = set(leaf._taken), dict(leaf._shared)
    elif type(leaf) is tp.Tensor:
        require_readable(leaf, "compare")
        return leaf if leaf.device == device else copied_to(leaf, device)
    elif hasattr(leaf, "__dlpack__") and not isinstance(leaf, tp.Variable):
        return tp.asarray(leaf, device=device)
    return leaf


def _leaves(value: Any, name: str, rerouter: Rerouter, depth: int = 0) -> dict[str, object]:
    """What a function returned, by place, but for objects that cannot be compared."""
    require_depth(depth)
    if isinstance(value, tp.Tensor | tp.Variable):
        require_readable(tensor := as_tensor(value), "compare")
        return {name: np.array(read(rerouter.on_device(tensor)), order="C")}
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.array(value)
        return {name: array if array.dtype.kind in "biufV" else array.tolist()}
    if isinstance(value, str | bytes):
        return {name: value}
    parts: Mapping[str, object] = {}
    if isinstance(value, Mapping):
        parts = {f"[{key!r}]": part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        parts = {f"[{place}]": part for place, part in enumerate(value)}
    elif is_dataclass(value):
        parts = {f".{field}": getattr(value, field) for field in value.__dataclass_fields__}
    found = (_leaves(part, name + step, rerouter, depth + 1) for step, part in parts.items())
    return {place: leaf for leaves in found for place, leaf in leaves.items()}


def _attempt(
    fn: Callable[..., object],
    inputs: Sequence[object],
    keywords: Mapping[str, object],
    device: str,
    home: str,
) -> _Attempt:
    rerouter = Rerouter(device)
    findings: list[tuple[str, int]] = []

    def work() -> dict[str, object]:
        with tp.default_device(home), intercept(rerouter):
            args, kwargs = with_leaves(partial(_placed, home), (inputs, keywords))
            rerouter.trail = Trail()
            return _leaves(fn(*args, **kwargs), "output", rerouter)

    def note(op: str) -> None:
        findings.append((op, rerouter.trail.length))

    try:
        found = inspect(partial(Rollback().around, work), note)
    finally:
        rerouter.close()
    # The home's kernels are looked up too, and one that it lacks is not this device's fault.
    is_own = found.fault is not None and found.fault.call.output.device == device
    fault = OpFault.of(found.fault) if found.fault and is_own else None
    counts = dict(found.judged), found.error_ratios, found.suspects, dict(found.not_judged)
    run = Run(device, found.result or {}, found.error, fault, *counts)
    return _Attempt(run, rerouter.trail, findings)


def _result(first: _Attempt, second: _Attempt) -> CompareResult:
    runs = first.run, second.run
    in_order = sorted((first, second), key=lambda attempt: attempt.sound_steps)
    faults = [attempt.run.fault for attempt in in_order if attempt.run.fault]
    errors = [run.error for run in runs if run.error is not None]
    if len(errors) == 2 and not faults:
        raise errors[0]
    if not (errors or faults or first.trail.length or second.trail.length):
        raise ValueError(
            "compare: the function ran no op of tensorproof in this thread, so nothing was judged; "
            "for one written in PyTorch, use `verify`"
        )
    tolerance = tolerance_for(first.trail.dtypes | second.trail.dtypes)
    apart = [] if errors else differences(first.run.outputs, second.run.outputs, tolerance)
    parts = not faults and any(difference.parts for difference in apart)
    suspect_steps = [
        step
        for ours, theirs in ((first, second), (second, first))
        for op, step in ours.findings
        if op in one_sided(ours.run, theirs.run)
    ]
    suspect_at = min(suspect_steps, default=inf)
    parting = first.trail.parting_from(second.trail, tolerance, suspect_at) if parts else None
    return CompareResult(runs, faults, apart, parting, tolerance)

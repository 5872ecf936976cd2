"""The libraries that other packages add. A fault of an adapter must not pass for its library's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, reduce
from typing import TYPE_CHECKING

import numpy as np

from tensorproof.conformance.audit.adapter import Adapter
from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.layouts import (
    Broadcast,
    Permute,
    Slice,
    Squeeze,
    ViewStep,
    apply_step,
)
from tensorproof.conformance.matrix.arrays import Arrays
from tensorproof.kernels.errors import DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "tensorproof.libraries"
_STEPS: tuple[ViewStep, ...] = (Slice(0, 1, 2, 1), Permute((1, 0)), Squeeze(1), Broadcast((2, 3)))


@cache
def entry_points() -> dict[str, list["EntryPoint"]]:
    from importlib import metadata  # slow to import, and seldom needed

    points: dict[str, list[EntryPoint]] = {}
    for point in metadata.entry_points(group=GROUP):
        points.setdefault(point.name, []).append(point)
    return points


def origin(point: "EntryPoint") -> str:
    return point.value + (f" of the package {point.dist.name}" if point.dist else "")


@contextmanager
def _blamed(library: str, step: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except (Exception, SystemExit) as error:
        adapter, cause = origin(entry_points()[library][0]), f"{type(error).__name__}: {error}"
        raise DeviceError(f"the adapter {adapter} {step}: {cause}{advice}") from error


@cache
def load(library: str) -> Adapter:
    point, *rivals = entry_points()[library]
    if rivals:
        raise DeviceError(
            f"both {origin(point)} and {origin(rivals[0])} claim {library}; uninstall one"
        )
    with _blamed(library, "failed to load"):
        adapter: Adapter = point.load()
        flaw = _flaw(adapter, library)
    if flaw is not None:
        raise DeviceError(f"the adapter {origin(point)} {flaw}")
    return adapter


def _flaw(adapter: object, library: str) -> str | None:
    if not isinstance(adapter, Adapter):
        return f"must be an Adapter, and is a {type(adapter).__name__}"
    if not (isinstance(adapter.arrays, type) and issubclass(adapter.arrays, Arrays)):
        return "must have a subclass of Arrays for `arrays`"
    if getattr(adapter.arrays, "name", None) != library:
        return f"must set the `name` of its arrays to {library!r}"
    if unknown := [op for op in (*adapter.calls, *adapter.lacks) if op not in CONTRACTS]:
        return f"names {unknown[0]!r}, which is no op"
    if odd := [op for op, spelling in adapter.calls.items() if not hasattr(spelling, "__code__")]:
        return f"must spell {odd[0]} with a lambda or a def that returns source text"
    return None


def started(adapter: Adapter, device: str | None) -> Arrays:
    """Its arrays, once all that every case relies on has been tried."""
    library = adapter.arrays.name
    try:
        with _blamed(library, "failed to start"):
            arrays = adapter.arrays(device)
            arrays.describe()
    except DeviceError as error:
        if isinstance(error.__cause__, ValueError) and device not in (None, "auto"):
            raise error.__cause__ from None
        raise
    with _blamed(library, "has `imports` or a `choose_device` that cannot run"):
        exec("\n".join((*adapter.imports.values(), adapter.choose_device(arrays.device))), {})
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    with _blamed(library, "cannot load an array and read it back"), arrays.active():
        tensor = arrays.load(values)
        if not isinstance(tensor, arrays.array_type):
            raise TypeError(f"`load` gave a {type(tensor).__name__}, which is not its `type_name`")
        if arrays.signature(tensor) != ("float32", values.shape):
            raise TypeError(f"`signature` gave {arrays.signature(tensor)} for float32[2, 3]")
        _require_equal(arrays.read(tensor), values)
    advice = "; if its arrays have no views like NumPy's, set `has_strides = False`"
    with _blamed(library, "cannot lay out an array", advice), arrays.active():
        arrays.is_dense(tensor)
        view = reduce(arrays.view, _STEPS, tensor)
        _require_equal(arrays.read(view), reduce(apply_step, _STEPS, values))
    return arrays


def _require_equal(got: object, wanted: np.ndarray) -> None:
    is_alike = isinstance(got, np.ndarray) and got.dtype == wanted.dtype
    if not (is_alike and np.array_equal(np.asarray(got), wanted)):
        shown = " ".join(repr(got).split())
        raise ValueError(f"`read` gave {shown:.80} for {wanted.tolist()} in float32")

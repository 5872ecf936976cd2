"""The back end behind `cpu`, once its compiled module is known to load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from tensorproof.backends import host
from tensorproof.backends.cpu import _native, precision, probes
from tensorproof.backends.cpu.arena import release_spare
from tensorproof.backends.cpu.fusion import CpuFuser
from tensorproof.backends.cpu.planners import TABLE
from tensorproof.backends.cpu.program import instruction_set_of
from tensorproof.backends.cpu.replay import native_replay
from tensorproof.backends.fences import Fences
from tensorproof.backends.numpy import NumpyBackend
from tensorproof.kernels.capturing.groups import Fuser
from tensorproof.kernels.capturing.recording import Recording, Replay
from tensorproof.kernels.convert import HostArray
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.errors import DeviceError
from tensorproof.kernels.quantized_matrix import Weight
from tensorproof.kernels.spec import Shape

_INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")

_native.set_threads(host.usable_cores())


class CpuBackend(NumpyBackend):
    """NumPy's kernels remain for views, and for calls on empty tensors."""

    table = TABLE.then(NumpyBackend.table)

    def __init__(self, device: str) -> None:
        self.device = device

    def from_numpy(self, array: HostArray) -> HostArray:
        aligned = _native.empty(array.shape, array.dtype)
        aligned[...] = array
        return aligned

    def filling_threads(self) -> int:
        return _native.get_threads()

    def unfilled(self, shape: Shape, dtype: DType) -> HostArray:
        return _native.empty(shape, dtype.numpy)

    def mappable(self, nbytes: int, phase: int) -> "_native.MappedBlock":
        return _native.MappedBlock(nbytes, phase)

    def release_memory(self) -> None:
        release_spare()
        _native.release_kept_blocks()

    def describe(self) -> dict[str, str | int]:
        native: dict[str, str | int] = {
            "instruction_set": instruction_set_of(self.device),
            "threads": _native.get_threads(),
        }
        return super().describe() | native

    def weight_dtype(self, stored: DType) -> DType:
        return stored

    def fastest_compute(self, weight: Weight) -> DType | None:
        return precision.fastest_compute(self.device, weight)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        fences = Fences()
        previous = _native.swap_allocator(fences.allocate)
        try:
            with super().guarded():
                yield
        finally:
            _native.swap_allocator(previous)
        fences.check()

    def fuser(self) -> Fuser:
        return CpuFuser()

    def view_repeater(self, source: HostArray, view: HostArray) -> Callable[..., HostArray] | None:
        return _native.view_repeater(source, view)

    def replayer(self, recording: Recording) -> Replay | None:
        return native_replay(recording, self.device)

    @contextmanager
    def shared_by(self, processes: int) -> Iterator[None]:
        if processes == 1:  # which keeps the user's number of threads, even past the cores
            yield
            return
        before = _native.get_threads()
        try:
            _native.set_threads(min(before, max(1, host.usable_cores() // processes)))
            yield
        finally:
            _native.set_threads(before)

    def ceiling_probes(self) -> dict[str, Callable[[], float]]:
        return probes.ceiling_probes(instruction_set_of(self.device))

    def variants(self) -> list[str]:
        own = instruction_set_of(self.device)
        return [f"cpu:{name}" for name in _native.instruction_sets() if name != own]


@cache
def backend_for_variant(variant: str | None) -> CpuBackend:
    if variant is None:
        return CpuBackend("cpu")
    if variant not in _INSTRUCTION_SETS:
        known = ", ".join(f"cpu:{name}" for name in _INSTRUCTION_SETS)
        raise ValueError(f"unknown device 'cpu:{variant}'; use cpu, or one of {known}")
    if variant not in _native.instruction_sets():
        usable = ", ".join(_native.instruction_sets())
        raise DeviceError(
            f"the {variant} kernels are not built, or this processor cannot run them; "
            f"here there are {usable}"
        )
    return CpuBackend(f"cpu:{variant}")

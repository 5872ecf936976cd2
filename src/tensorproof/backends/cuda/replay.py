"""A recording as a CUDA graph, over memory that is planned once."""

import threading
from collections.abc import Callable, Hashable, Sequence

from tensorproof.backends import placement
from tensorproof.backends.cuda.array import DeviceArray
from tensorproof.backends.cuda.gpu import Gpu
from tensorproof.backends.cuda.program import Launches
from tensorproof.backends.cuda.runtime import ALIGNMENT, Memory
from tensorproof.kernels.capturing.recording import Recording
from tensorproof.kernels.plan import run_for
from tensorproof.kernels.spec import Spec

_WIDEST_PACK = 32
_MOST_GRAPHS = 16
"""For one recording: enough for every alignment of an argument."""


def _span(spec: Spec) -> tuple[int, int]:
    """The lowest byte of a view, counted from its first element, and the bytes from there on."""
    reaches = [(n - 1) * step for n, step in zip(spec.shape, spec.strides, strict=True)]
    lowest, length = sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
    return (lowest * spec.dtype.itemsize, length * spec.dtype.itemsize) if spec.size else (0, 0)


class GraphReplay:
    """A graph holds addresses. Variables and constants stay where they are, arguments are copied
    in before each launch, and results are copied out after it.
    """

    def __init__(self, recording: Recording, gpu: Gpu) -> None:
        self._recording, self._gpu = recording, gpu
        self._shifts = placement.byte_offsets(recording)
        self._working: list[tuple[int, Launches]] = [
            (i, step.plan.kernel.program)
            for i, step in enumerate(recording.steps)
            if step.plan.kernel and step.plan.kernel.program
        ]
        self._specs = {
            value: spec
            for step in recording.steps
            for value, spec in zip(step.results, step.plan.call.outputs, strict=True)
        }
        returned = {recording.roots[value] for value in recording.outputs} & self._specs.keys()
        self._returned_bytes = {root: self._specs[root].nbytes for root in returned}
        self._checks_indices = any(step.index_user for step in recording.steps)
        self._arena, self._addresses = self._place()
        self._staging: dict[int, Memory] = {}
        self._graphs: dict[tuple[int, ...], Callable[[], None]] = {}
        # The copies and the launch of one call must not mix with those of another.
        self._lock = threading.Lock()

    def _place(self) -> tuple[Memory, dict[Hashable, int]]:
        """The arena, and the address of each constant, result and scratch buffer."""
        steps = self._recording.steps
        lives: dict[Hashable, placement.LiveRange] = dict(
            placement.live_ranges(self._recording).items()
        )
        for i, launches in self._working:
            for value in self._returned_bytes.keys() & steps[i].results:
                lives[value] = placement.LiveRange(i, len(steps), self._returned_bytes[value])
            for slot, nbytes in enumerate(launches.buffer_bytes, len(steps[i].operands)):
                if slot not in launches.results:
                    lives[i, slot] = placement.LiveRange(i, i, nbytes)
        offsets, nbytes = placement.pack(lives.items(), ALIGNMENT)
        arena = self._gpu.runtime.allocate(nbytes)
        addresses = {name: arena.ptr + offset for name, offset in offsets.items()}
        addresses.update((v, array.address) for v, array in self._recording.constants.items())
        return arena, addresses

    def _issue(self) -> None:
        def address_of(value: int) -> int:
            return self._addresses[self._recording.roots[value]] + self._shifts[value]

        for i, launches in self._working:
            step = self._recording.steps[i]
            results = dict(zip(launches.results, step.results, strict=True))
            addresses = [address_of(value) for value in step.operands]
            for slot, _ in enumerate(launches.buffer_bytes, len(addresses)):
                addresses.append(self._addresses[results.get(slot, (i, slot))])
            if step.index_user:
                run_for(step.index_user, launches.issue, [addresses])
            else:
                launches.issue(addresses)

    def _stage(self, place: int, array: DeviceArray) -> int:
        """Copy an argument in, and return the address that its first element then has."""
        runtime, (lowest, nbytes) = self._gpu.runtime, _span(array.spec)
        if place not in self._staging:
            self._staging[place] = runtime.allocate(nbytes + _WIDEST_PACK)
        # The order of a sum of floats follows their alignment, so the copy keeps that.
        lead = (array.address + lowest) % _WIDEST_PACK if array.spec.dtype.is_float else 0
        start = self._staging[place].ptr + lead
        runtime.copy(start, array.address + lowest, nbytes)
        return start - lowest

    def _launch(self, inputs: tuple[int, ...]) -> None:
        if inputs not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._addresses.update(zip(self._recording.inputs, inputs, strict=True))
            self._graphs[inputs] = self._gpu.runtime.graph_of(self._issue)
        self._graphs[inputs]()

    def __call__(
        self, inputs: Sequence[DeviceArray]
    ) -> tuple[Sequence[DeviceArray], Sequence[DeviceArray]]:
        recording, gpu, count = self._recording, self._gpu, self._recording.argument_count
        holders = dict(zip(recording.inputs, inputs, strict=True))
        # Before anything is written, in case there is no room.
        copies = {root: gpu.allocate(nbytes) for root, nbytes in self._returned_bytes.items()}
        with self._lock:
            staged = [self._stage(place, inputs[place]) for place in range(count)]
            self._launch((*staged, *[array.address for array in inputs[count:]]))
            for root, (memory, address) in copies.items():
                gpu.runtime.copy(address, self._addresses[root], self._returned_bytes[root])
                holders[root] = DeviceArray(memory, address, self._specs[root])
        if self._checks_indices:
            gpu.bad_index.may_be_set = True

        outputs = []
        for value in recording.outputs:
            root = recording.roots[value]
            holder = holders.get(root) or recording.constants[root]
            spec = self._specs.get(value, holder.spec)
            outputs.append(DeviceArray(holder.memory, holder.address + self._shifts[value], spec))
        return outputs, [inputs[place] for place, _ in recording.written]

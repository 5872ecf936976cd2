"""Sorting and selection."""

from tensorproof.backends.cpu import _native
from tensorproof.backends.cpu.program import Program, planner, rows_of
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Kernel

# Two arrays of a key and a position.
_WORKING_BYTES = 32


def _along_axis(program: Program, kernel: str, held: int, **parameters: object) -> Kernel:
    """Run a kernel on rows, for which it holds `held` entries each."""
    axis = program.call.attributes["axis"]
    x = program.dense_rows(program.inputs[0].with_last(axis))
    outputs = [program.buffer(spec) for spec in program.call.outputs]
    program.reserve(_WORKING_BYTES * min(held * _native.get_threads(), x.spec.size))
    with program.writing_with_last(axis, *outputs) as targets:
        program.step(kernel, [x, *targets], **rows_of(x), **parameters)
    return program.finish(*outputs)


@planner("argsort", dtypes.ALL)
def argsort(program: Program) -> Kernel:
    attributes = program.call.attributes
    length = program.call.output.shape[attributes["axis"]]
    return _along_axis(program, "argsort", length, descending=attributes["descending"])


@planner("topk", dtypes.ALL)
def topk(program: Program) -> Kernel:
    k = program.call.attributes["k"]
    return _along_axis(program, "topk", 3 * k, k=k)

"""Views, copies, and outputs that follow from their positions."""

from tensorproof.backends.cuda.arguments import ceil_div, pack_indexer
from tensorproof.backends.cuda.array import DeviceArray
from tensorproof.backends.cuda.dtype_codes import integer_code
from tensorproof.backends.cuda.instances import bits_of
from tensorproof.backends.cuda.launch_shapes import pack_of
from tensorproof.backends.cuda.planners.indexing import checked_indices
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call, Kernel, KernelTable

VIEWS = KernelTable()

_DRAWS_PER_THREAD = 4


@VIEWS.register(["bitcast", "reshape", "permute", "broadcast_to"], dtypes.ALL)
def view(call: Call) -> Kernel:
    spec = call.output
    return Kernel("view", lambda x: DeviceArray(x.memory, x.address, spec))


@VIEWS.register("slice", dtypes.ALL)
def slice_view(call: Call) -> Kernel:
    spec = call.output
    step = call.operands[0].strides[call.attributes["axis"]] * call.dtype.itemsize
    return Kernel("view", lambda x, start: DeviceArray(x.memory, x.address + start * step, spec))


@planner(["copy", "contiguous", "full"], dtypes.ALL)
def copy(program: Program) -> Kernel:
    return program.finish(program.copied())


@planner("concat", dtypes.ALL)
def concat(program: Program) -> Kernel:
    return program.finish(program.concatenated())


@planner("write", dtypes.ALL)
def write(program: Program) -> Kernel:
    x, values, at = program.inputs
    axis, dtype = program.call.attributes["axis"], x.spec.dtype
    places = x.spec.shape[axis] - values.spec.shape[axis] + 1
    if values.spec.size == 0:
        checked_indices(program, at, places)
        return program.finish(x)
    values = program.untransposed(values)
    strides = [x.spec.strides, values.spec.strides]
    count, packs = pack_indexer(values.spec.shape, strides, pack_of(dtype))
    program.launch_threads(
        ("write_at", bits_of(dtype)),
        count,
        [x, values, at],
        integer_code(at.spec.dtype),
        places,
        x.spec.strides[axis],
        packs,
        checks_indices=True,
    )
    return program.finish(x)


@planner("iota", [dtypes.int64])
def iota(program: Program) -> Kernel:
    out = program.buffer(program.call.output)
    program.launch_threads(("iota", dtypes.int64), out.spec.size, [out], out.spec.size)
    return program.finish(out)


@planner("split", [dtypes.uint32])
@planner("bits", dtypes.UNSIGNED)
@planner(["uniform", "normal"], dtypes.FLOATS)
def draw(program: Program) -> Kernel:
    (key,) = program.inputs
    out = program.buffer(program.call.output)
    program.launch_threads(
        ("draw_random", f"draw::{program.call.op}", out.spec.dtype),
        ceil_div(out.spec.size, _DRAWS_PER_THREAD),
        [out, key],
        key.spec.strides[0],
        out.spec.size,
    )
    return program.finish(out)

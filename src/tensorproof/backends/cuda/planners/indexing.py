"""Gathering and scattering."""

from tensorproof.backends.cuda.arguments import pack_indexer, strided_indexer
from tensorproof.backends.cuda.instances import bits_of, ignoring_sign
from tensorproof.backends.cuda.launch_shapes import pack_of
from tensorproof.backends.cuda.planners.order import sort_rows
from tensorproof.backends.cuda.program import Program, planner
from tensorproof.backends.planning import View, loops_over
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel
from tensorproof.kernels.rules import replace_axis
from tensorproof.kernels.spec import Shape


def checked_indices(program: Program, index: View, size: int) -> View:
    """The indices in one dense row of uint64, with `size` in the place of each bad one."""
    spec = index.spec
    out = program.scratch(dtypes.uint64, spec.size)
    if spec.size:
        program.launch_threads(
            ("check_indices", spec.dtype),
            spec.size,
            [out, index],
            spec.size,
            size,
            strided_indexer(loops_over(spec.shape, spec)),
            checks_indices=True,
        )
    return out


@planner(["index_select", "take_along_axis"], dtypes.ALL)
def gather(program: Program) -> Kernel:
    call, (x, index) = program.call, program.inputs
    axis, out = call.attributes["axis"], program.buffer(call.output)
    size = x.spec.shape[axis]
    if out.spec.size == 0:
        checked_indices(program, index, size)
        return program.finish(out)
    if call.op == "index_select":
        source = replace_axis(x.spec.strides, axis, *[0] * index.spec.ndim)
        chosen = replace_axis((0,) * x.spec.ndim, axis, *index.spec.strides)
    else:
        source, chosen = replace_axis(x.spec.strides, axis, 0), index.spec.strides
    _gather(program, out, (x, source), (index, chosen), axis)
    return program.finish(out)


def gather_rows(program: Program, out: View, x: View, index: View) -> None:
    """`out[i] = x[index[i]]`, for matrices and a dense row of indices."""
    _gather(program, out, (x, (0, x.spec.strides[1])), (index, (1, 0)), 0)


def _gather(
    program: Program, out: View, source: tuple[View, Shape], chosen: tuple[View, Shape], axis: int
) -> None:
    """Each operand comes with its strides along the axes of `out`."""
    x, index, dtype = source[0], chosen[0], out.spec.dtype
    strides = [out.spec.strides, source[1], chosen[1]]
    count, packs = pack_indexer(out.spec.shape, strides, pack_of(dtype))
    program.launch_threads(
        ("gather", bits_of(dtype), index.spec.dtype),
        count,
        [out, x, index],
        x.spec.shape[axis],
        x.spec.strides[axis],
        packs,
        checks_indices=True,
    )


@planner("index_add", dtypes.NUMERIC)
def index_add(program: Program) -> Kernel:
    x, index, values = program.inputs
    out = program.buffer(program.call.output)
    if out.spec.size and index.spec.size:
        _add_runs(program, out, x, index, values)
    else:
        checked_indices(program, index, x.spec.shape[program.call.attributes["axis"]])
        program.copy(x, out)
    return program.finish(out)


@planner("index_select_backward", dtypes.FLOATS)
def index_select_backward(program: Program) -> Kernel | Decline:
    gradient, index = program.inputs
    if not (program.call.output.size and index.spec.size):
        return Decline("there is nothing to add")
    out = program.buffer(program.call.output)
    _add_runs(program, out, None, index, gradient)
    return program.finish(out)


def _add_runs(program: Program, out: View, x: View | None, index: View, values: View) -> None:
    """A stable sort of the indices gives each entry of the axis its run of values."""
    axis, shape, dtype = program.call.attributes["axis"], out.spec.shape, out.spec.dtype
    size, count = shape[axis], index.spec.size
    targets = checked_indices(program, index, size)
    order, in_order = program.scratch(dtypes.int64, count), program.buffer(targets.spec)
    sort_rows(program, targets, positions=order, values=in_order)
    starts = program.scratch(dtypes.int64, size + 1)
    finding = "find_runs", dtypes.uint64
    program.launch_threads(finding, size + 1, [starts, in_order], count, size + 1)

    flat = replace_axis(shape, axis, count)
    if (terms := values.spec.reshaped(flat)) is None:
        values, terms = program.dense(values), values.spec.like(flat)
    along_axis = replace_axis((0,) * len(shape), axis, 1)
    strides = [out.spec.strides, (x or out).spec.strides, replace_axis(terms.strides, axis, 0)]
    threads, packs = pack_indexer(shape, [*strides, along_axis], pack_of(dtype), along_rows=True)
    program.launch_threads(
        ("add_runs", ignoring_sign(dtype)),
        threads,
        [out, x, values, starts, order],
        terms.strides[axis],
        packs,
    )

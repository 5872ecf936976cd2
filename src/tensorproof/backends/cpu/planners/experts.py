"""Products by experts. One driver groups the rows, and hands each group to a product kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from tensorproof.backends.cpu.planners import matmul, quantized
from tensorproof.backends.cpu.planners.blocks import block_parameters
from tensorproof.backends.cpu.planners.quantized import as_dtype
from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import View
from tensorproof.backends.products import Matrix, Product
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# From here on every format has one kernel, its packed one.
_MANY_ROWS = 65


def _tiers(kernel_for: Callable[[int], str]) -> dict[str, object]:
    """The kernels for ever more rows, and the most that each takes."""
    tiers: dict[str, object] = {}
    for tier, (kernel, rows) in enumerate(groupby(range(1, _MANY_ROWS + 1), kernel_for)):
        tiers |= {f"kernel_{tier}": kernel, f"most_rows_{tier}": max(rows)}
    return tiers


def _routing(program: Program, num_experts: int) -> tuple[View, dict[str, object]]:
    experts, x = program.named["experts"], program.named["x"].spec
    sharing = experts.spec.size * x.shape[-1] // x.size
    return program.indices(experts, num_experts), {"sharing": sharing, "num_experts": num_experts}


def _by_experts(
    program: Program,
    x: View,
    stacks: Sequence[View | None],
    out: View,
    kernel_for: Callable[[int], str],
    parameters: dict[str, object],
) -> Kernel:
    """`stacks` are the weights and two more operands, each [experts, columns, ...]."""
    weights = stacks[0]
    assert weights is not None
    experts, routing = _routing(program, weights.spec.shape[0])

    def steps(axis: int) -> tuple[int, tuple[int, ...]]:
        first, *rest = (v.spec.strides[axis] * v.spec.dtype.itemsize if v else 0 for v in stacks)
        return weights.spec.shape[axis], (0, first, 0, *rest)

    program.step(
        "by_experts",
        [x, weights, out, *stacks[1:], experts],
        count=experts.spec.size,
        x_bytes=x.spec.shape[-1] * x.spec.dtype.itemsize,
        out_size=out.spec.dtype.itemsize,
        steps=[steps(0), steps(1)],
        may_redo=kernel_for(_MANY_ROWS) == "matmul_bfloat16_pairs",
        **routing,
        **_tiers(kernel_for),
        **parameters,
    )
    return program.finish(as_dtype(program, out, program.call.output.dtype))


@planner("expert_matmul", dtypes.FLOATS)
def expert_matmul(program: Program) -> Kernel:
    x, weights = program.dense(program.inputs[0]), program.inputs[1]
    accumulator, (_, columns, depth) = program.call.attributes["accumulator"], weights.spec.shape
    out = program.buffer(program.call.output)
    _, across, down = weights.spec.strides
    # An axis of one element is as good as dense.
    b = Matrix(weights, down if depth > 1 else 1, across if columns > 1 else 1)
    product = Product([], Matrix(x, depth, 1), b, Matrix(out, columns, 1), 1, columns, depth)

    def kernel_for(rows: int) -> str:
        return matmul.kernel_for(replace(product, rows=rows), accumulator)

    parameters = matmul.parameters_of(product, accumulator)
    return _by_experts(program, x, [weights, None, None], out, kernel_for, parameters)


@planner("expert_matmul_backward", dtypes.FLOATS)
def expert_matmul_backward(program: Program) -> Kernel:
    gradient, x = map(program.dense, program.inputs[:2])
    accumulator, out = program.call.attributes["accumulator"], program.buffer(program.call.output)
    num_experts, rows, columns = out.spec.shape
    experts, routing = _routing(program, num_experts)
    depth = experts.spec.size
    a, b = (program.buffer(v.spec.like((depth, v.spec.shape[-1]))) for v in (gradient, x))
    matrices = Matrix(a, 1, rows), Matrix(b, columns, 1), Matrix(out, columns, 1)
    program.step(
        "by_experts_backward",
        [gradient, x, out, a, b, experts],
        kernel_0="matmul_packed",
        **routing,
        **matmul.parameters_of(Product([], *matrices, rows, columns, depth), accumulator),
    )
    return program.finish(out)


def _stacked(program: Program, name: str) -> View | None:
    if (view := program.named.get(name)) is None:
        return None
    view, count = program.dense(view), program.call.attributes["num_experts"]
    rows, width = view.spec.shape
    return view.viewed_as(view.spec.like((count, rows // count, width)))


@planner("quantized_expert_matmul", quantized.NARROW_FLOATS)
def quantized_expert_matmul(program: Program) -> Kernel | Decline:
    call = program.call
    if call.attributes["accumulator"] is dtypes.float64:
        return quantized.IN_FLOAT64
    x = as_dtype(program, program.inputs[0], dtypes.float32)
    codes, scales, biases = (_stacked(program, name) for name in ("codes", "scales", "biases"))
    out = program.buffer(call.output.like(dtype=dtypes.float32))
    return _by_experts(
        program,
        x,
        [codes, scales, biases or scales],
        out,
        lambda rows: quantized.kernel_for(rows, call.attributes["activation_bits"]),
        quantized.parameters_of(program, x.spec.shape[-1], out.spec.shape[-1]),
    )


@planner("block_expert_matmul", quantized.NARROW_FLOATS)
def block_expert_matmul(program: Program) -> Kernel | Decline:
    call = program.call
    if call.attributes["accumulator"] is dtypes.float64:
        return quantized.IN_FLOAT64
    x = as_dtype(program, program.inputs[0], dtypes.float32)
    blocks, scales = _stacked(program, "blocks"), _stacked(program, "scales")
    out = program.buffer(call.output.like(dtype=dtypes.float32))
    parameters = {"columns": out.spec.shape[-1], **block_parameters(program, x.spec.shape[-1])}
    stacks = [blocks, scales or blocks, None]
    return _by_experts(program, x, stacks, out, lambda rows: "block_matmul", parameters)

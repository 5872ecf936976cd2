"""Products with, and rows of, matrices of stored blocks. The kernels compute in float32."""

from tensorproof.backends.cpu.planners.quantized import IN_FLOAT64, NARROW_FLOATS, as_dtype
from tensorproof.backends.cpu.program import Program, planner
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel
from tensorproof.kernels.ops.block_formats import FORMATS


def block_parameters(program: Program, depth: int) -> dict[str, object]:
    """What the native `BlockProduct` asks for."""
    attributes, scales = program.call.attributes, program.named.get("scales")
    return {
        "format": attributes["format"],
        "depth": depth,
        "row_bytes": FORMATS[attributes["format"]].bytes_of(depth),
        "scale_count": scales.spec.shape[-1] if scales else 0,
        "activation_bits": attributes.get("activation_bits"),
    }


@planner("block_matmul", NARROW_FLOATS)
def block_matmul(program: Program) -> Kernel | Decline:
    call = program.call
    if call.attributes["accumulator"] is dtypes.float64:
        return IN_FLOAT64
    x = as_dtype(program, program.inputs[0], dtypes.float32)
    matrix = [program.dense(view) for view in program.inputs[1:]]
    out = program.buffer(call.output.like(dtype=dtypes.float32))
    depth = x.spec.shape[-1]
    if call.attributes["activation_bits"]:
        program.reserve(x.spec.nbytes)
    program.step(
        "block_matmul",
        [x, matrix[0], out, matrix[-1]],
        rows=x.spec.size // depth,
        columns=out.spec.shape[-1],
        **block_parameters(program, depth),
    )
    return program.finish(as_dtype(program, out, call.output.dtype))


@planner("block_select", NARROW_FLOATS)
def block_select(program: Program) -> Kernel | Decline:
    index, *matrix = program.inputs
    if any(view.spec.shape[1] > 1 and view.spec.strides[1] != 1 for view in matrix):
        return Decline("the rows are not dense, and the body copies only those that it selects")
    blocks, scales = matrix[0], matrix[-1]
    index = program.indices(index, blocks.spec.shape[0])
    out = program.buffer(program.call.output.like(dtype=dtypes.float32))
    program.step(
        "block_select",
        [index, blocks, out, scales],
        count=index.spec.size,
        blocks_down=blocks.spec.strides[0],
        scales_down=scales.spec.strides[0] * scales.spec.dtype.itemsize,
        **block_parameters(program, out.spec.shape[-1]),
    )
    return program.finish(as_dtype(program, out, program.call.output.dtype))

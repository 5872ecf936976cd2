"""Products with, and rows of, quantized matrices. The kernels compute in float32."""

from tensorproof.backends.cpu.program import Program, planner
from tensorproof.backends.planning import View
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel

# Up to here, turning the codes into panels would cost more than reading them in place loses.
_MOST_FEW_ROWS = 8
NARROW_FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
IN_FLOAT64 = Decline("the quantized kernels compute in float32")


def _matrix(program: Program, depth: int) -> dict[str, object]:
    return {
        "bits": program.call.attributes["bits"],
        "group": program.call.attributes["group"],
        "depth": depth,
        "has_biases": "biases" in program.named,
        "scale_dtype": program.named["scales"].spec.dtype,
    }


def as_dtype(program: Program, view: View, dtype: dtypes.DType) -> View:
    return program.dense(program.converted(view, dtype))


def _as_plain_product(depth: int, columns: int) -> dict[str, object]:
    """What the packed matmul asks of its operands. It never reads b, which the codes replace."""
    steps = {"a_down": depth, "a_across": 1, "b_down": 0, "b_across": 0}
    operands = dict.fromkeys(("a_dtype", "b_dtype", "c_dtype"), dtypes.float32)
    return {"batches": [], "c_down": columns, "c_across": 1, **steps, **operands}


def kernel_for(rows: int, activation_bits: int | None) -> str:
    way = "few_rows" if rows <= _MOST_FEW_ROWS else "packed"
    return f"quantized_{way}{'_int8' if activation_bits else ''}"


def parameters_of(program: Program, depth: int, columns: int) -> dict[str, object]:
    """All that a product's kernel asks for but its rows."""
    return {
        "columns": columns,
        "activation_bits": program.call.attributes["activation_bits"],
        **_matrix(program, depth),
        **_as_plain_product(depth, columns),
    }


@planner("quantized_matmul", NARROW_FLOATS)
def quantized_matmul(program: Program) -> Kernel | Decline:
    call = program.call
    if call.attributes["accumulator"] is dtypes.float64:
        return IN_FLOAT64
    x = as_dtype(program, program.inputs[0], dtypes.float32)
    codes, *per_group = map(program.dense, program.inputs[1:])
    out = program.buffer(call.output.like(dtype=dtypes.float32))
    depth, columns = x.spec.shape[-1], codes.spec.shape[0]
    rows, activation_bits = x.spec.size // depth, call.attributes["activation_bits"]
    if rows <= _MOST_FEW_ROWS or activation_bits:
        program.reserve(x.spec.nbytes)
    program.step(
        kernel_for(rows, activation_bits),
        [x, codes, out, per_group[0], per_group[-1]],
        rows=rows,
        **parameters_of(program, depth, columns),
    )
    return program.finish(as_dtype(program, out, call.output.dtype))


@planner("quantized_select", NARROW_FLOATS)
def quantized_select(program: Program) -> Kernel | Decline:
    call = program.call
    index, codes, *per_group = program.inputs
    if call.attributes["accumulator"] is dtypes.float64:
        return IN_FLOAT64
    if any(view.spec.shape[1] > 1 and view.spec.strides[1] != 1 for view in (codes, *per_group)):
        return Decline("the rows are not dense, and the body copies only those that it selects")
    index = program.indices(index, codes.spec.shape[0])
    out = program.buffer(call.output.like(dtype=dtypes.float32))
    scales, biases = per_group[0], per_group[-1]
    program.step(
        "quantized_select",
        [index, codes, out, scales, biases],
        count=index.spec.size,
        codes_down=codes.spec.strides[0],
        scales_down=scales.spec.strides[0],
        biases_down=biases.spec.strides[0],
        **_matrix(program, out.spec.shape[-1]),
    )
    return program.finish(as_dtype(program, out, call.output.dtype))

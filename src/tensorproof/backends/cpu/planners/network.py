"""Softmax, the norms, the loss, rope and attention."""

from tensorproof.backends.cpu.program import Program, planner, rows_of
from tensorproof.backends.planning import View, around_axis, loops_over
from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Decline, Kernel
from tensorproof.kernels.dtypes import DType

# Narrower columns would leave most of each vector empty, so they are transposition into rows.
_NARROWEST_COLUMNS = 8
# With more, queries fill enough of a vector's lanes for the tiled kernel to win.
_MOST_FEW_QUERIES = 8
# It bounds the working area that each thread keeps.
_WIDEST_HEAD = 4096


def _dtype_of(view: View | None) -> DType | None:
    return view.spec.dtype if view else None


@planner(["softmax", "log_softmax"], dtypes.FLOATS)
def softmax(program: Program) -> Kernel:
    call, (x,) = program.call, program.inputs
    axis = call.attributes["axis"]
    out = program.buffer(call.output)
    sizes = around_axis(x.spec, axis)
    if sizes["width"] >= _NARROWEST_COLUMNS:
        program.step(
            "softmax_columns", [program.dense(x), out], op=call.op, dtype=call.dtype, **sizes
        )
    else:
        x = program.dense_rows(x.with_last(axis))
        with program.writing_with_last(axis, out) as targets:
            program.step("softmax_rows", [x, *targets], op=call.op, **rows_of(x))
    return program.finish(out)


@planner(["layer_norm", "rms_norm"], dtypes.FLOATS)
def norm(program: Program) -> Kernel:
    operands = {name: program.dense_rows(view) for name, view in program.named.items()}
    x, weight, bias = operands["x"], operands.get("weight"), operands.get("bias")
    out = program.buffer(program.call.output)
    program.step(
        "norm",
        [x, weight, bias, out],
        op=program.call.op,
        eps=program.call.attributes["eps"],
        weight_dtype=_dtype_of(weight),
        bias_dtype=_dtype_of(bias),
        **rows_of(x),
    )
    return program.finish(out)


@planner(["cross_entropy", "cross_entropy_backward"], dtypes.FLOATS)
def cross_entropy(program: Program) -> Kernel:
    *gradient, logits, targets = program.inputs
    attributes = program.call.attributes
    ignored = attributes["ignore_index"]
    if ignored is not None:
        ignored = (ignored + 2**63) % 2**64 - 2**63  # a uint64 has the bits of this int64
    targets = program.indices(targets, logits.spec.shape[-1], ignored)
    logits = program.dense_rows(logits)
    out = program.buffer(program.call.output)
    program.step(
        program.call.op,
        [logits, targets, *map(program.dense, gradient), out],
        reduction=attributes["reduction"],
        ignored=ignored,
        **rows_of(logits),
    )
    return program.finish(out)


@planner("rope", dtypes.FLOATS)
def rope(program: Program) -> Kernel:
    x, cos, sin = map(program.dense_rows, program.inputs)
    leading, pairs = x.spec.shape[:-1], cos.spec.shape[-1]
    tables = (table.spec.broadcast_to((*leading, pairs)) for table in (cos, sin))
    out = program.buffer(program.call.output)
    program.step(
        "rope",
        [x, cos, sin, out],
        dtype=x.spec.dtype,
        table_dtype=cos.spec.dtype,
        rows=loops_over(leading, x.spec, *tables),
        width=x.spec.shape[-1],
        pairs=pairs,
        interleaved=program.call.attributes["interleaved"],
    )
    return program.finish(out)


@planner(["attention", "attention_backward"], dtypes.FLOATS)
def attention(program: Program) -> Kernel | Decline:
    call = program.call
    if call.attributes["window"] or call.attributes["softcap"] or "sinks" in call.names:
        return Decline("the kernels take no window, cap or sinks")
    if call.operands[2].dtype is not call.dtype:
        return Decline("the kernels take keys of the queries' dtype")
    q, k, v = (program.named[name] for name in "qkv")
    if max(q.spec.shape[3], v.spec.shape[3]) > _WIDEST_HEAD:
        return Decline(f"the tiles hold heads of up to {_WIDEST_HEAD} features")
    mask, lengths, gradient = map(program.named.get, ("mask", "key_length", "gradient"))
    batch, heads, queries, _ = q.spec.shape
    _, key_heads, keys, value_width = v.spec.shape
    lengths = lengths and program.indices(lengths, keys + 1)
    kernel = "attention_backward" if gradient else "attention_tiled"
    if not gradient and queries <= _MOST_FEW_QUERIES:
        kernel, k, v = "attention_few_queries", program.dense_rows(k), program.dense_rows(v)
    # The strides of an absent operand are never used.
    spread = mask.spec.broadcast_to((batch, heads, queries, keys)) if mask else q.spec
    specs = [q.spec, k.spec, v.spec, spread, (gradient or q).spec]
    outputs = [program.buffer(spec) for spec in program.call.outputs]
    program.step(
        kernel,
        [q, k, v, mask, lengths, *([gradient] if gradient else []), *outputs],
        dtype=q.spec.dtype,
        axes=[(n, [spec.strides[axis] for spec in specs]) for axis, n in enumerate(q.spec.shape)],
        group=heads // key_heads,
        keys=keys,
        value_width=value_width,
        has_lengths=lengths is not None,
        mask_dtype=_dtype_of(mask),
        causal=call.attributes["causal"],
        scale=call.attributes["scale"],
    )
    return program.finish(*outputs)

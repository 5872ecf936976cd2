"""Triton kernels, each with a switch for the flaws that such a kernel tends to have."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def _softmax(x, out, width, row_stride, column_stride, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    offsets = columns if FLAW == "stride" else columns * column_stride
    padding = 0.0 if FLAW == "other=0" else -float("inf")
    values = tl.load(x + row * row_stride + offsets, mask=inside, other=padding).to(tl.float32)
    if FLAW != "no maximum":
        values -= tl.max(values, axis=0)
    powers = tl.exp(values)
    mask = None if FLAW == "unmasked store" else inside
    tl.store(out + row * width + columns, powers / tl.sum(powers, axis=0), mask=mask)


def softmax(x, flaw=None):
    rows, width = x.shape
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    _softmax[(rows,)](x, out, width, *x.stride(), flaw, triton.next_power_of_2(width))
    return out


def softmax_reference(x, flaw=None):
    return torch.softmax(x, -1)


@triton.autotune(
    configs=[triton.Config({"TILE": 64}, num_warps=4), triton.Config({"TILE": 32}, num_warps=2)],
    key=["m", "n", "k"],
)
@triton.heuristics({"IS_EVEN": lambda args: args["k"] % args["TILE"] == 0})
@triton.jit
def _matmul(
    a, b, out, m, n, k, a_strides, b_strides,
    FLAW: tl.constexpr, TILE: tl.constexpr, IS_EVEN: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), a.dtype.element_ty if FLAW == "accumulator" else tl.float32)
    for start in range(0, k, TILE):
        depth = start + tl.arange(0, TILE)
        inside = depth < (start + TILE if IS_EVEN else k)
        left = a + rows * a_strides[0] + depth[None, :] * a_strides[1]
        right = b + depth[:, None] * b_strides[0] + columns * b_strides[1]
        left = tl.load(left, mask=(rows < m) & inside[None, :], other=0)
        right = tl.load(right, mask=inside[:, None] & (columns < n), other=0)
        if FLAW == "default precision":
            total = tl.dot(left, right, total)
        elif total.dtype == tl.bfloat16:
            total += tl.dot(left, right).to(tl.bfloat16)
        else:
            total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out + rows * n + columns, total, mask=(rows < m) & (columns < n))


def matmul(a, b, flaw=None):
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty((m, n), dtype=a.dtype, device=a.device)

    def grid(meta):
        return triton.cdiv(m, meta["TILE"]), triton.cdiv(n, meta["TILE"])

    _matmul[grid](a, b, out, m, n, k, a.stride(), b.stride(), flaw)
    return out


def matmul_reference(a, b, flaw=None):
    return a @ b


@triton.jit
def _normalized(x, width, inside, FLAW: tl.constexpr):
    values = tl.load(x, mask=inside, other=0).to(tl.float32)
    centred = values - tl.sum(values) / width
    if FLAW != "padding in the variance":
        centred = tl.where(inside, centred, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    return centred * scale, scale


@triton.jit
def _layer_norm(x, weight, bias, out, width, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    normal, _ = _normalized(x + at, width, inside, FLAW)
    result = normal * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(out + at, result, inside)


@triton.jit
def _layer_norm_backward(
    x, weight, dy, dx, dweight, dbias, width, FLAW: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    normal, scale = _normalized(x + at, width, inside, FLAW)
    incoming = tl.load(dy + at, inside, other=0).to(tl.float32)
    weighted = incoming * tl.load(weight + columns, inside, other=0)
    result = weighted - normal * (tl.sum(weighted * normal) / width)
    if FLAW != "no gradient through the mean":
        result -= tl.sum(weighted) / width
    tl.store(dx + at, result * scale, inside)
    tl.atomic_add(dweight + columns, incoming * normal, inside)
    tl.atomic_add(dbias + columns, incoming, inside)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.flaw, out, (rows, width) = flaw, torch.empty_like(x), x.shape
        _layer_norm[(rows,)](x, weight, bias, out, width, flaw, triton.next_power_of_2(width))
        return out

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx, (rows, width) = torch.empty_like(x), x.shape
        dy = dy if ctx.flaw == "stride of the gradient" else dy.contiguous()
        sums = torch.zeros(2, width, dtype=torch.float32, device=x.device)
        _layer_norm_backward[(rows,)](
            x, weight, dy, dx, *sums, width, ctx.flaw, triton.next_power_of_2(width)
        )
        return dx, *sums.to(x.dtype), None


def layer_norm(x, weight, bias, flaw=None):
    return LayerNorm.apply(x, weight, bias, flaw)


def layer_norm_reference(x, weight, bias, flaw=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)

"""Products, and the ops of a transformer and its training."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.ops import workloads as w
from tensorproof.bench.ops.attention_options import with_options
from tensorproof.bench.ops.catalog.entry import (
    FLOATS,
    Dimensions,
    Entry,
    Request,
    any_rank,
    positive,
)
from tensorproof.bench.ops.workloads import EPS, Operand, Workload

# Rotating a smaller operand out of the cache would take many thousands of copies.
_LEAST_COLD = 2**17
_PRODUCTS = (*FLOATS, tp.int64)
_WHY_INT64 = "PyTorch wraps a product of narrower integers, where ours sums it in 64 bits"
# Large enough that a wrong update shows in 16 bits.
_RATE, _DECAY, _STEP = 0.25, 0.5, 3

_OF_PRODUCT = Dimensions(
    ("MxKxN", "BxMxKxN"),
    "an MxK matrix times a KxN one, or a batch of B such products",
    ((1024, 1024, 1024), (48, 256, 64, 256)),
    ((33, 77, 129), (3, 33, 77, 129)),
    ((4096, 4096, 4096),),
)
_OF_ATTENTION = Dimensions(
    ("HxTxD", "BxHxTxD", "BxHxQxTxD"),
    "B rows of H heads of width D over T tokens, with Q queries if they are not as many",
    ((1, 12, 512, 64), (1, 12, 1, 1024, 64)),
    ((2, 3, 33, 24), (2, 3, 5, 129, 24)),
    ((16, 12, 1024, 64),),
)
_OF_ROPE = Dimensions(
    ("...xTxD",),
    "T tokens of an even width D",
    ((12, 512, 64),),
    ((3, 33, 26),),
    ((768, 1024, 64),),
)
_OF_LOGITS = Dimensions(
    ("...xROWSxCLASSES",), "the logits", ((256, 50257),), ((7, 33, 129),), ((1024, 50257),)
)
_OF_ROWS = any_rank("the shape of x, normalised along its last axis", "...xWIDTH")


def _adopted(request: Request, workload: Workload, size: int) -> Workload:
    operands = (
        replace(x, cold=x.cold and math.prod(x.shape) >= _LEAST_COLD) for x in workload.operands
    )
    return replace(workload, shape=request.label, operands=tuple(operands), size=size)


def _matmul(request: Request) -> Workload:
    *batch, m, k, n = request.shape
    is_linear = request.choice("layout", "nk", "kn") == "nk"
    if not batch:
        workload = (w.linear if is_linear else w.matmul)(m, k, n)
    elif is_linear:
        workload = w.batched_matmul(*request.shape)
    else:
        workload = request.workload(
            [Operand((*batch, m, k)), Operand((*batch, k, n))],
            lambda a, b: tp.matmul(a, b),
            lambda torch, a, b: torch.bmm(a, b),
            flops=2 * math.prod(request.shape),
        )
    if not request.dtype.is_float:  # The ceiling is that of floats, and MLX has no such product.
        workload = replace(workload, flops=0, bare=None)
    return _adopted(request, workload, math.prod((*batch, m, n)))


def _einsum(request: Request) -> Workload:
    *batch, m, k, n = request.shape
    subscripts = "bmk,bkn->bmn" if batch else "mk,kn->mn"
    return request.workload(
        [Operand((*batch, m, k)), Operand((*batch, k, n))],
        lambda a, b: tp.einsum(subscripts, a, b),
        lambda torch, a, b: torch.einsum(subscripts, a, b),
        flops=2 * math.prod(request.shape) * request.dtype.is_float,
        size=math.prod((*batch, m, n)),
    )


def _attention(request: Request) -> Workload:
    batch, heads, *lengths, width = request.shape if len(request.shape) > 3 else (1, *request.shape)
    queries, keys = lengths[0], lengths[-1]
    kv_heads, causal = (
        request.count("kv_heads", heads, heads),
        request.flag("causal", queries == keys),
    )
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide the {heads} heads, and {kv_heads} does not")
    if causal and queries != keys:
        raise ValueError(
            "causal needs as many queries as keys: otherwise PyTorch's mask starts from the "
            "first key, and ours ends at the last"
        )
    if "causal" not in request.settings:
        request = replace(request, settings={**request.settings, "causal": str(causal).lower()})
    workload = w.attention(
        queries, keys, heads=heads, width=width, kv_heads=kv_heads, batch=batch, causal=causal
    )
    window, cap = (
        request.count(n, 1) if n in request.settings else None for n in ("window", "softcap")
    )
    if window and not causal and queries > 1:
        raise ValueError("a window needs one query, or a causal mask")
    if (sinks := request.flag("sinks", False)) or window or cap:
        workload = with_options(
            workload, causal=causal or bool(window), window=window, softcap=cap, sinks=sinks
        )
    return _adopted(request, workload, queries * max(keys, batch * heads * width))


def _rope(request: Request) -> Workload:
    *_, tokens, width = request.shape
    if width % 2:
        raise ValueError(f"the width D must be even, got {width}")

    def peer(torch: Any, x: Any, cos: Any, sin: Any) -> object:
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)

    tables = (Operand((tokens, width // 2), values=wave) for wave in (np.cos, np.sin))
    return request.workload([request.x, *tables], lambda x, cos, sin: tp.rope(x, cos, sin), peer)


def _layer_norm(request: Request) -> Workload:
    width = request.shape[-1:]
    return request.workload(
        [request.x, Operand(width), Operand(width)],
        lambda x, weight, bias: tp.layer_norm(x, weight, bias, EPS),
        lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, width, weight, bias, EPS),
    )


def _rms_norm(request: Request) -> Workload:
    width = request.shape[-1:]
    return request.workload(
        [request.x, Operand(width)],
        lambda x, weight: tp.rms_norm(x, weight, EPS),
        lambda torch, x, weight: torch.nn.functional.rms_norm(x, width, weight, EPS),
    )


def _cross_entropy(request: Request) -> Workload:
    *rows, classes = request.shape
    return _adopted(request, w.cross_entropy(math.prod(rows), classes), math.prod(request.shape))


def _adamw(request: Request) -> Workload:
    settings = {"lr": _RATE, "beta1": 0.9, "beta2": 0.999, "weight_decay": _DECAY, "eps": 1e-8}

    def peer(torch: Any, weight: Any, gradient: Any, first: Any, second: Any, step: Any) -> object:
        torch._fused_adamw_(
            [weight],
            [gradient],
            [first],
            [second],
            [],
            [step],
            **settings,
            amsgrad=False,
            maximize=False,
        )
        return weight, first, second

    step = Operand((1,), "float32", values=lambda x: np.full_like(x, _STEP), share_read=0)
    return request.workload(
        [*[request.x] * 3, Operand(request.shape, values=lambda x: positive(x) / 256), step],
        lambda weight, gradient, first, second, _: tp.adamw(
            weight, gradient, first, second, _RATE, _STEP, decay=_DECAY
        ),
        peer,
        size=3 * math.prod(request.shape),
    )


def entries() -> Iterator[Entry]:
    functional = "torch.nn.functional"
    layout = {"layout": "nk by default, as a linear layer stores its weights, or kn"}
    peer = f"{functional}.linear, torch.mm or torch.bmm"
    yield Entry("matmul", peer, _OF_PRODUCT, _PRODUCTS, _matmul, layout, False, _WHY_INT64)
    yield Entry("einsum", "torch.einsum", _OF_PRODUCT, _PRODUCTS, _einsum, {}, False, _WHY_INT64)
    settings = {"kv_heads": "H by default", "causal": "true by default, unless Q is not T"}
    settings |= {
        "window": "none by default",
        "softcap": "none by default",
        "sinks": "false by default",
    }
    peer = f"{functional}.scaled_dot_product_attention"
    yield Entry("attention", peer, _OF_ATTENTION, FLOATS, _attention, settings)
    yield Entry("rope", "four products and a cat, having no call for it", _OF_ROPE, FLOATS, _rope)
    yield Entry("layer_norm", f"{functional}.layer_norm", _OF_ROWS, FLOATS, _layer_norm)
    yield Entry("rms_norm", f"{functional}.rms_norm", _OF_ROWS, FLOATS, _rms_norm)
    yield Entry("cross_entropy", f"{functional}.cross_entropy", _OF_LOGITS, FLOATS, _cross_entropy)
    peer = "the kernel of torch.optim.AdamW(fused=True), which works in place"
    yield Entry("adamw", peer, any_rank("the shape of the parameter"), FLOATS, _adamw)

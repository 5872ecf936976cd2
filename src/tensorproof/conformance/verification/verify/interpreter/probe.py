"""Small kernels with known answers, which the mended interpreter must give before it is trusted."""

from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import JITFunction

from tensorproof.conformance.verification.verify.interpreter.launch import Launch

_SIDE = 16
_WIDE = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp64": torch.float64}
_FLOAT8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def broken_dtypes() -> frozenset[str]:
    """By Triton's names. It raises if float32 is among them, since every kernel needs that."""
    with _disable_current_modes(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        if wrong := next(_mistakes(torch.float32), None):
            raise ArithmeticError(f"its {wrong} is wrong")
        return frozenset(name for name, dtype in (_WIDE | _FLOAT8).items() if _is_broken(dtype))


def _is_broken(dtype: torch.dtype) -> bool:
    try:
        return any(_mistakes(dtype))
    except Exception:
        return True


def _conversions(wide: Any, narrow: Any, product: Any, side: tl.constexpr) -> None:
    at = tl.arange(0, side)[:, None] * side + tl.arange(0, side)[None, :]
    tl.store(narrow + at, tl.load(wide + at).to(narrow.dtype.element_ty))
    x = tl.load(narrow + at)
    tl.store(product + at, tl.dot(x, tl.trans(x), out_dtype=product.dtype.element_ty))


def _arithmetic(source: Any, results: Any, scale: Any, side: tl.constexpr) -> None:
    at = tl.arange(0, side)
    x, y = tl.load(source + at), tl.load(source + side + at, mask=at < side - 1, other=-2.5)
    tl.store(results + at, x * y + 1)
    tl.store(results + side + at, tl.where(x < y and x > -1, -x, tl.maximum(x, y)))
    tl.store(results + 2 * side + at, tl.cumsum(at.to(x.dtype), 0) + tl.sum(x * 0 + 3, 0))
    tl.store(results + 3 * side + at, x * scale)
    tl.atomic_add(results + 4 * side + at // 2, at.to(x.dtype))


def _launch(function: Any, *args: object) -> None:
    Launch(JITFunction(function), 0, (), lambda warning: None).run((1,), args, {})


def _mistakes(dtype: torch.dtype) -> Iterator[str]:
    wide = torch.randn(
        _SIDE, _SIDE, generator=torch.Generator().manual_seed(0), dtype=torch.float32
    )
    summed = torch.float64 if dtype == torch.float64 else torch.float32
    narrow, product = torch.zeros_like(wide, dtype=dtype), torch.zeros_like(wide, dtype=summed)
    _launch(_conversions, wide, narrow, product, _SIDE)
    if not torch.equal(narrow.double(), wide.to(dtype).double()):
        yield "cast"
    operand = narrow
    if dtype == torch.float32:  # TF32
        operand = (narrow.view(torch.int32) >> 13 << 13).view(torch.float32)
    if not (product - operand.double() @ operand.double().T).abs().max() < 2e-5:
        yield "tl.dot"
    if dtype.itemsize > 1:
        results = torch.zeros(5, _SIDE, dtype=dtype)
        _launch(_arithmetic, narrow, results, 0.3, _SIDE)
        for got, (name, wanted) in zip(results, _answers(narrow).items(), strict=True):
            if not torch.equal(got, wanted.to(dtype)):
                yield name


def _answers(source: Tensor) -> dict[str, Tensor]:
    x, y, at = source[0], source[1].clone(), torch.arange(_SIDE)
    y[-1] = -2.5
    widened = x.to(torch.promote_types(x.dtype, torch.float32))
    return {
        "arithmetic": x * y + 1,
        "comparison": torch.where((x < y) & (x > -1), -x, torch.maximum(x, y)),
        "sum": at.cumsum(0) + 3 * _SIDE,
        "float argument": widened * torch.tensor(0.3, dtype=torch.float32).item(),
        "atomic add": torch.zeros_like(at).index_add(0, at // 2, at),
    }

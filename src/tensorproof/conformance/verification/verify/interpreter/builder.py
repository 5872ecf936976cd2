"""Triton's NumPy back end, with a GPU's arithmetic wherever the two differ.

Triton keeps bfloat16 and float8 in unsigned integers, and then adds and compares those. Here they
are ml_dtypes' arrays, on which its elementwise ops are right as they stand.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tensorproof.conformance.verification.verify.interpreter import libdevice
from tensorproof.conformance.verification.verify.interpreter.errors import CannotRun
from tensorproof.conformance.verification.verify.interpreter.memory import Memory

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "int1": bool,
        **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
        **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "bf16": ml_dtypes.bfloat16,
        "fp8e4nv": ml_dtypes.float8_e4m3fn,
        "fp8e5": ml_dtypes.float8_e5m2,
        "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
        "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    }.items()
}
# The terms that one instruction of a tensor core adds before it rounds to its accumulator.
_MMA_DEPTH = 16
_TF32_BITS = np.uint32(0xFFFFE000)


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(
        self, memory: Memory, broken: Collection[str], warn: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._memory, self._warn = memory, warn
        self._dtypes = {name: dtype for name, dtype in DTYPES.items() if name not in broken}
        # Its checks of overflow cost several ops each, and assert only in a debug build.
        self.options: Any = replace(
            self.options,
            sanitize_overflow=False,
            allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
        )

    def numpy_dtype(self, dtype: Any) -> np.dtype[Any]:
        scalar = dtype.scalar
        if isinstance(scalar, tl.pointer_type):
            return DTYPES["uint64"]
        if (found := self._dtypes.get(scalar.name)) is None:
            raise CannotRun(
                f"the interpreter of Triton {triton.__version__} gets {scalar.name} wrong: "
                "use a GPU, or another dtype"
            )
        return found

    def tensor(self, values: Array, dtype: Any, shape: tuple[int, ...] = ()) -> Any:
        handle = TensorHandle(values.reshape(shape or (1,)), dtype)
        return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)

    def get_bf16(self, value: float) -> Any:
        """Triton 3.6 lacks it."""
        return self.cast_impl(self.get_fp32(value), tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        values, wanted = source.data, self.numpy_dtype(dtype)
        if values.dtype.kind not in "biu" and values.itemsize < 4:
            values = values.astype(np.float32)
        if dtype.scalar.is_fp8():  # cvt.satfinite
            largest = float(ml_dtypes.finfo(wanted).max)  # type: ignore[no-untyped-call]
            values = np.clip(values, -largest, largest)
        elif values.dtype.kind == "f" and wanted.kind in "iu" and wanted.itemsize >= 4:
            return TensorHandle(_saturated(values, wanted), dtype.scalar)
        return TensorHandle(values.astype(wanted), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        result = self.cast_impl(source, dtype)
        if rounding == ir.ROUNDING_MODE.RTZ:
            rounded, exact = (np.abs(h.data.astype(np.float64)) for h in (result, source))
            _bits(result.data)[rounded > exact] -= 1
        return result

    def create_int_to_ptr(self, source: Any, dtype: Any) -> Any:
        self._memory.is_known = False
        return TensorHandle(source.data.astype(np.uint64), dtype.scalar)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *_: object) -> Any:
        left, right, result = a.data, b.data, total.data
        if left.dtype == np.float32 and precision == ir.INPUT_PRECISION.TF32:
            # Triton hands a tensor core the float32 as it is, which drops the low bits.
            left, right = ((_bits(x) & _TF32_BITS).view(np.float32) for x in (left, right))
        wide = np.dtype(np.float32) if result.itemsize < 4 else result.dtype
        left, right, depth = left.astype(wide), right.astype(wide), left.shape[-1]
        if a.data.dtype == np.float32 and precision.name == "BF16x3":
            left, right = _in_two_bfloat16(left), _in_two_bfloat16(right)
        step = depth if wide == result.dtype else _MMA_DEPTH
        for start in range(0, depth, step):
            product = left[..., start : start + step] @ right[..., start : start + step, :]
            result = (product + result.astype(wide)).astype(result.dtype)
        return TensorHandle(result, total.dtype.scalar)

    def create_dot_scaled(self, *_: object) -> Any:
        raise NotImplementedError("tl.dot_scaled needs a GPU")

    def create_inline_asm(self, *_: object) -> Any:
        raise NotImplementedError("inline assembly needs a GPU")

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Any], dtype: Any, is_pure: bool
    ) -> Any:
        values = libdevice.evaluate(symbol, [operand.data for operand in operands])
        return TensorHandle(values.astype(self.numpy_dtype(dtype)), dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        element = pointers.get_element_ty()
        dtype, addresses, wanted = self.numpy_dtype(element), pointers.data, mask.data
        default = np.zeros(addresses.shape, dtype) if other is None else other.data
        bits = _bits(default)
        if (strays := self._memory.strays(addresses, wanted, dtype.itemsize)) is not None:
            found = np.full(dtype.itemsize, self._memory.fill, np.uint8).view(bits.dtype)
            wanted, bits = wanted & ~strays, np.where(strays, found, bits)
        return TensorHandle(native.load(addresses, wanted, bits, bits.dtype).view(dtype), element)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *_: object) -> None:
        wanted = self._memory.writable(pointers.data, mask.data, value.data.itemsize)
        native.store(pointers.data, _bits(value.data), wanted)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, *_: object) -> Any:
        def swap(old: Array) -> Array:
            return np.where(_bits(old) == _bits(expected.data), value.data, old)

        return self._in_turn(pointers, np.ones(pointers.data.shape, bool), value, swap)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        if op == ir.ATOMIC_OP.FADD:
            self._warn(
                "it adds floats atomically: on a GPU their order, and so the last bits, may "
                "differ from run to run"
            )
            if value.data.itemsize < 4:
                return self._in_turn(pointers, mask.data, value, lambda old: old + value.data)
        wanted = self._memory.writable(pointers.data, mask.data, value.data.itemsize)
        return super().create_atomic_rmw(op, pointers, value, TensorHandle(wanted, tl.int1), *rest)

    def _in_turn(
        self, pointers: Any, mask: Array, value: Any, update: Callable[[Array], Array]
    ) -> Any:
        """An atomic op, in rounds within which no address comes twice. It gives the old values."""
        shape = pointers.data.shape
        waiting, before = np.flatnonzero(mask), np.zeros(shape, value.data.dtype)
        while waiting.size:
            first = np.unique(pointers.data.ravel()[waiting], return_index=True)[1]
            now = np.zeros(shape, bool)
            now.flat[waiting[first]] = True
            lanes = TensorHandle(now, tl.int1)
            old = self.create_masked_load(pointers, lanes, None).data.view(before.dtype)
            self.create_masked_store(pointers, TensorHandle(update(old), value.dtype), lanes)
            waiting, before = np.delete(waiting, first), np.where(now, old, before)
        return TensorHandle(before, value.dtype.scalar)


def _saturated(values: Array, dtype: np.dtype[Any]) -> Array:
    """As PTX's cvt does. NumPy leaves what is out of range to the processor."""
    limits = np.iinfo(dtype)
    result = np.where(np.isnan(values), 0, values).astype(dtype)
    result[values >= float(limits.max)] = limits.max
    result[values <= float(limits.min)] = limits.min
    return result


def _in_two_bfloat16(values: Array) -> Array:
    high = values.astype(DTYPES["bf16"]).astype(np.float32)
    low = np.nan_to_num(values - high, posinf=0, neginf=0).astype(DTYPES["bf16"])
    return np.asarray(high + low.astype(np.float32))

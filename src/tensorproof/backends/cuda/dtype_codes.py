"""The codes of dtypes that a kernel learns only at launch, as dtype_codes.cuh has them.

A kernel tests for all but one of the dtypes that it handles, and has no check in its inner loops.
So any other is refused here, when the launch is planned.
"""

from tensorproof.kernels import dtypes
from tensorproof.kernels.dtypes import DType

BOOL_CODE = 0
_INTEGER_CODES = {
    dtypes.uint8: 1,
    dtypes.uint16: 2,
    dtypes.uint32: 3,
    dtypes.uint64: 4,
    dtypes.int8: 5,
    dtypes.int16: 6,
    dtypes.int32: 7,
    dtypes.int64: 8,
}
_FLOAT_CODES = {dtypes.float16: 9, dtypes.bfloat16: 10, dtypes.float32: 11, dtypes.float64: 12}


def float_code(dtype: DType) -> int:
    """For `with_float`, `read_float` and `write_float`."""
    return _code(dtype, _FLOAT_CODES, "a float")


def integer_code(dtype: DType) -> int:
    """For `read_integer`."""
    return _code(dtype, _INTEGER_CODES, "an integer")


def number_code(dtype: DType) -> int:
    """For a kernel that takes both."""
    return _code(dtype, _INTEGER_CODES | _FLOAT_CODES, "a number")


def _code(dtype: DType, codes: dict[DType, int], role: str) -> int:
    if dtype not in codes:
        raise NotImplementedError(f"the CUDA kernels do not handle {dtype} as {role}")
    return codes[dtype]

"""Python numbers as 0-d tensors, which keeps changing scalars out of the plan cache's keys."""

from functools import lru_cache

import numpy as np

from tensorproof.kernels import dtypes
from tensorproof.kernels.convert import Scalar, scalar_array
from tensorproof.kernels.devices import backend_for
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.spec import dense
from tensorproof.kernels.tensor import Tensor


def as_scalar(value: object) -> Scalar | None:
    """`value` as a Python number, or None if it is no number."""
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, int | float) else None


def default_dtype(*numbers: Scalar) -> DType:
    if any(isinstance(number, float) for number in numbers):
        return dtypes.float32
    return dtypes.bool_ if all(isinstance(number, bool) for number in numbers) else dtypes.int64


def constant(value: Scalar, dtype: DType, device: str) -> Tensor:
    if isinstance(value, float):
        # Equal keys would confuse 0.0 with -0.0, and NaN would never be found again.
        return _constant(value if value and value == value else value.hex(), dtype, device)
    return _constant(int(value), dtype, device)


@lru_cache(maxsize=1024, typed=True)
def _constant(key: float | str, dtype: DType, device: str) -> Tensor:
    array = scalar_array(float.fromhex(key) if isinstance(key, str) else key, dtype)
    return Tensor(dense((), dtype, device), backend_for(device).from_numpy(array))

"""A dtype that a kernel learns at launch is one that it handles, under the header's own number."""

import re
from pathlib import Path

import pytest

from tensorproof.backends.cuda import dtype_codes
from tensorproof.backends.cuda.arguments import encoded
from tensorproof.kernels import dtypes


@pytest.fixture(scope="module")
def in_header():
    header = Path(dtype_codes.__file__).parent / "kernels" / "dtype_codes.cuh"
    names = re.findall(r"k(\w+)", re.search(r"enum : \w+ {(.*?)}", header.read_text(), re.S)[1])
    return {name.lower(): code for code, name in enumerate(names)}


@pytest.mark.parametrize(
    ("code_of", "handled"),
    [
        (dtype_codes.float_code, dtypes.FLOATS),
        (dtype_codes.integer_code, dtypes.INTEGERS),
        (dtype_codes.number_code, dtypes.NUMERIC),
    ],
)
def test_a_reader_gets_its_own_dtypes_alone(in_header, code_of, handled):
    for dtype in dtypes.ALL:
        if dtype in handled:
            assert code_of(dtype) == in_header[dtype.name]
        else:
            with pytest.raises(NotImplementedError, match=f"do not handle {dtype.name} as"):
                code_of(dtype)


def test_the_code_of_a_bool_mask(in_header):
    assert in_header["bool"] == dtype_codes.BOOL_CODE


def test_no_dtype_reaches_a_kernel_unchecked():
    with pytest.raises(TypeError, match="DType"):
        encoded((1, dtypes.float32))

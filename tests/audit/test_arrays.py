"""Operands reach each library with their bits and their layout, and come back unchanged."""

import sys
from functools import reduce

import numpy as np
import pytest

from tensorproof.conformance.audit.libraries import arrays_of
from tensorproof.conformance.contracts.common.cases import Input
from tensorproof.conformance.contracts.common.data import any_bits
from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.conformance.contracts.common.layouts import LAYOUTS
from tensorproof.kernels.errors import DeviceError


@pytest.fixture(params=["numpy", "torch", "mlx"])
def arrays(request):
    pytest.importorskip(request.param)
    return arrays_of(request.param, "cpu")


def placed(arrays, dtype, shape, layout):
    operand = Input(dtype, shape, any_bits, layout).draw(np.random.default_rng(0))
    with arrays.active():
        return operand.values, reduce(arrays.view, operand.steps, arrays.load(operand.base))


@pytest.mark.parametrize("dtype", ALL)
def test_every_bit_survives_in_every_layout(arrays, dtype):
    others = [((), "dense"), ((), "squeezed"), ((3, 0), "dense")]
    for shape, layout in [*(((5, 67), name) for name in ("dense", *LAYOUTS)), *others]:
        values, tensor = placed(arrays, dtype, shape, layout)

        back = arrays.read(tensor)

        assert (back.dtype, back.shape) == (values.dtype, shape)
        assert back.tobytes() == values.tobytes(), layout


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_strides_are_those_of_the_case(arrays, dtype, layout):
    values, tensor = placed(arrays, dtype, (5, 7), layout)
    copied = (arrays.name, layout) == ("torch", "reversed")

    assert arrays.read(tensor).strides == (values.copy() if copied else values).strides
    assert arrays.is_dense(tensor) == (copied or values.flags.c_contiguous)


def test_what_is_no_array_is_named(arrays):
    with pytest.raises(TypeError, match=f"is a list, not an array of {arrays.name}"):
        arrays.read([1.0])


def test_an_unknown_device_is_a_mistake(arrays):
    with pytest.raises(ValueError, match=f"{arrays.name} has no device 'abacus'; choose from cpu"):
        arrays_of(arrays.name, "abacus")


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_an_absent_device_is_a_device_error(library):
    pytest.importorskip(library)
    with pytest.raises(DeviceError, match=f"{library} .*finds"):
        arrays_of(library, "cuda:99")


@pytest.mark.parametrize(("library", "module"), [("torch",) * 2, ("mlx", "mlx.core")])
def test_a_library_that_is_not_installed_is_named_with_the_remedy(library, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(DeviceError, match=f"{library} is not installed; run `pip install"):
        arrays_of(library)

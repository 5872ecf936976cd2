"""The matrix can fail: each planted fault is caught by the cell that should catch it."""

from functools import partial, update_wrapper

import numpy as np
import pytest
from conformance.faults import FAULTS, flushes_subnormals
from conformance.subjects import ArrayKernel, judge, sound
from numpy.lib.stride_tricks import as_strided

from tensorproof.conformance.contracts import activations, functions
from tensorproof.conformance.matrix.device import DeviceSubject
from tensorproof.kernels.devices import working_devices

FUNCTIONS = [c.op for c in (*functions.CONTRACTS, *activations.CONTRACTS) if c.pointwise]
COMPOSITES = ["softmax", "log_softmax", "logsumexp", "rms_norm", "layer_norm", "rope", "attention"]
OTHER_BOUNDED = ["add", "divide", "pow", "sum", "mean", "var", "matmul", "random.normal"]


def planted(kernel, cell_id, **traits):
    right = sound(cell_id.partition("/")[0])
    return ArrayKernel(update_wrapper(partial(kernel, right), kernel), **traits)


@pytest.mark.parametrize(
    ("kernel", "cell_id"), FAULTS, ids=[f"{kernel.__name__}-{cell}" for kernel, cell in FAULTS]
)
def test_a_planted_fault_is_caught(kernel, cell_id):
    result = judge(cell_id, planted(kernel, cell_id))

    assert result.status == "wrong"
    # A kernel that merely breaks, or returns another dtype, would show nothing about the cases.
    for failure in result.failures:
        assert not failure.reason.startswith(("it raised", "the dtype or shape")), failure


@pytest.mark.parametrize("cell_id", sorted({cell_id for _, cell_id in FAULTS}))
def test_the_same_cell_passes_without_the_fault(cell_id):
    result = judge(cell_id, ArrayKernel(sound(cell_id.partition("/")[0])))

    assert result.status == "pass", result.failures


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("op", FUNCTIONS + COMPOSITES + OTHER_BOUNDED)
def test_an_error_of_64_ulps_fails_in_float32(op, direction):
    def off_by_64_ulps(right, *args, **options):
        result = right(*args, **options)
        ordinary = np.isfinite(result) & (result != 0)
        return np.where(ordinary, result + direction * 64 * np.spacing(result), result)

    cell_id = f"{op}/float32/values"
    result = judge(cell_id, planted(off_by_64_ulps, cell_id))

    assert result.status == "wrong"
    assert 1 < result.error_ratio < np.inf


@pytest.mark.parametrize("op", ["exp", "softmax", "matmul", "attention", "max"])
def test_nan_never_passes(op):
    def all_nan(right, *args, **options):
        return np.full_like(right(*args, **options), np.nan)

    cell_id = f"{op}/float32/values"

    assert judge(cell_id, planted(all_nan, cell_id)).error_ratio == np.inf


@pytest.mark.parametrize("device", [d for d in working_devices() if d.startswith(("cpu", "numpy"))])
@pytest.mark.parametrize(("side", "word"), [(1, "past"), (-1, "before")])
def test_a_write_outside_the_output_is_caught(device, side, word):
    class Overrun(DeviceSubject):
        def call(self, op, arguments):
            result = super().call(op, arguments)
            output = result._array[::side]
            as_strided(output, (output.size + 1,), output.strides, writeable=True)[-1] = 0
            return result

    result = judge("exp/float32/values/67", Overrun(device))

    assert result.status == "wrong"
    assert f"wrote {word}" in result.failures[0].reason


@pytest.mark.parametrize(
    "cell_id", ["cast/float32/to-bfloat16/special", "multiply/float32/special"]
)
def test_a_device_that_declares_flushing_may_flush(cell_id):
    subject = planted(flushes_subnormals, cell_id, flushes_subnormals=True)

    assert judge(cell_id, subject).status == "pass"


def test_data_movement_may_never_flush():
    cell_id = "contiguous/float32/special"
    subject = planted(flushes_subnormals, cell_id, flushes_subnormals=True)

    assert judge(cell_id, subject).status == "wrong"


def test_the_wrong_dtype_fails_though_the_values_are_right():
    result = judge("exp/float16/values/67", ArrayKernel(lambda x: np.exp(x.astype(np.float32))))

    assert (result.failures[0].got, result.failures[0].wanted) == ("float32[67]", "float16[67]")


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (IndexError("5 is outside [0, 5)"), "pass"),
        (IndexError("out of range"), "wrong"),
        (ValueError("5 is outside [0, 5)"), "wrong"),
        (NotImplementedError("no kernel"), "missing"),
    ],
)
def test_a_refusal_needs_the_right_type_and_the_value(error, status):
    def refuse(*args, **options):
        raise error

    assert judge("index_select/int8/by-int8/errors/index_5", ArrayKernel(refuse)).status == status

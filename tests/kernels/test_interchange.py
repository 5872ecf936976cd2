import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorproof as tp
from tensorproof.kernels import dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_crosses_numpy_and_dlpack(dtype, device):
    array = np.arange(24).reshape(4, 6).astype(dtype.numpy)[::-1, 1::2].T
    x = tp.asarray(array, device=device)

    theirs = torch.from_dlpack(x)
    back = tp.asarray(theirs.T, device=device)

    assert x.dtype is back.dtype is dtype
    assert theirs.dtype is getattr(torch, dtype.name)
    assert theirs.tolist() == array.tolist()
    np.testing.assert_array_equal(back.numpy(), array.T, strict=True)


@pytest.mark.parametrize("name", [tp.int8, "int8", "i8", "INT8", np.int8, np.dtype("i1")])
def test_a_dtype_has_many_spellings(name):
    assert tp.zeros(1, name).dtype is tp.DType(name) is tp.int8
    assert tp.int8 == name != tp.uint8


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1, 2], tp.int64),
        ([1, 2.5], tp.float32),
        ([1e17, 2.0], tp.float32),
        (True, tp.bool),
        ([], tp.float32),
        (np.float64(1), tp.float64),
        ([np.ones(2, np.float16)] * 2, tp.float16),
        (range(3), tp.int64),
    ],
)
def test_default_dtypes(data, dtype):
    x = tp.asarray(data)

    assert x.dtype is dtype
    np.testing.assert_array_equal(x.numpy(), np.asarray(data).astype(dtype.numpy))


def test_python_numbers_are_kept_exactly_or_rounded_once():
    assert tp.asarray([2**64 - 1, 1], "u64").tolist() == [2**64 - 1, 1]
    assert tp.asarray([2**62 + 1, 1.0], "i64").tolist() == [2**62 + 1, 1]
    # Through float32 this would land on the tie, and go down to 1.
    assert tp.asarray([1 + 2**-8 + 2**-40], "bf16").item() == 1 + 2**-7


@pytest.mark.parametrize(
    ("data", "dtype", "error", "words"),
    [
        ([300], "u8", TypeError, "300 does not fit uint8"),
        ([-1], "u64", TypeError, "-1 does not fit uint64"),
        ([0.5], "i32", TypeError, "0.5 does not fit int32"),
        ([float("nan")], "i32", TypeError, "nan does not fit"),
        ([2.0**63], "i64", TypeError, "does not fit int64"),
        ([1e6], "f16", TypeError, "does not fit float16"),
        ([2**63], None, TypeError, "does not fit int64"),
        ([10**400], "f64", TypeError, "does not fit float64"),
        ([[1], [2, 3]], None, ValueError, r"one length, but \[0\] is 1 long and \[1\] is 2 long"),
        ("text", None, TypeError, "real numbers"),
        ([1j], None, TypeError, "real numbers"),
        (None, None, TypeError, "NoneType"),
        (np.ones(1, np.complex64), None, TypeError, "unknown dtype"),
        (np.ma.array([1], mask=[True]), None, TypeError, "mask"),
        (torch.ones(1, requires_grad=True), None, ValueError, "detach"),
        ([1], "float8", TypeError, "unknown dtype"),
        (np.ones((1,) * 33), None, ValueError, "at most 32 axes"),
    ],
)
def test_bad_data_is_refused(data, dtype, error, words):
    with pytest.raises(error, match=f"^asarray: .*{words}"):
        tp.asarray(data, dtype)


def test_any_byte_but_zero_is_true(device):
    mask = np.array([255, 2, 0, 1], np.uint8).view(bool)

    assert tp.sum(tp.asarray(mask, device=device)).item() == 3
    with pytest.raises(ValueError, match="need a copy"):
        tp.asarray(mask, device=device, copy=False)


def test_a_list_of_tensors_is_stacked_on_their_device(device):
    x = tp.asarray([1, 2], "bf16", device)

    stacked = tp.asarray([x[1], x[0]])

    assert (stacked.tolist(), stacked.dtype, stacked.device) == ([2, 1], tp.bfloat16, device)


def test_arrays_convert_as_cast_does(device):
    assert tp.asarray(np.array([300.7, -5, np.nan]), "u8", device).tolist() == [255, 0, 0]


def test_byte_swapped_and_misaligned_data_is_copied_and_never_shared():
    swapped = np.array([1, 2], ">i4")
    misaligned = np.frombuffer(b"\0" + np.array([1, 2], "<i4").tobytes(), "<i4", offset=1)

    for array in (swapped, misaligned):
        assert (tp.asarray(array) + 1).tolist() == [2, 3]
        with pytest.raises(ValueError, match="needs a copy"):
            tp.asarray(array, copy=False)


def test_sharing_is_done_or_refused(device):
    array = np.ones((2, 3), ml_dtypes.bfloat16)
    if not device.startswith(("cpu", "numpy")):
        with pytest.raises(ValueError, match="cannot share host memory"):
            tp.asarray(array, device=device, copy=False)
        return
    shared = tp.asarray(array.T, device=device, copy=False)

    array[0, 1] = 7

    assert tp.sum(shared, axis=1).tolist() == [2, 8, 2]


def test_data_is_copied_both_ways(device):
    array = np.ones((2, 3), ml_dtypes.bfloat16)
    copied = tp.asarray(array, device=device)

    array[0, 1] = 7
    copied.numpy()[...] = np.asarray(copied)[...] = 9

    assert tp.sum(copied).item() == 6
    assert not np.asarray(copied, copy=False).flags.writeable
    assert not np.from_dlpack(tp.ones(2, device=device)).flags.writeable


def test_exported_memory_outlives_its_tensor():
    theirs = torch.from_dlpack(tp.full(100_000, 2.0))
    gc.collect()
    tp.zeros(100_000)

    assert theirs.sum().item() == 200_000


def test_views_that_torch_cannot_take_are_exported_as_copies():
    x = tp.arange(3)

    assert torch.from_dlpack(x[::-1]).tolist() == [2, 1, 0]
    assert torch.from_dlpack(tp.broadcast_to(x, (2, 3))).tolist() == [[0, 1, 2]] * 2
    with pytest.raises(BufferError):
        x[::-1].__dlpack__(copy=False)


def test_moving_between_devices(device):
    x = tp.arange(6, device="numpy")[::-2]

    moved = x.to(device)

    assert (moved.device, moved.tolist()) == (device, [5, 3, 1])
    assert moved.to(device) is moved

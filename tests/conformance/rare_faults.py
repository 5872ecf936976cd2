"""Faults too rare for the fixed cases, each planted in the `numpy` device."""

import os
import signal

import tensorproof as tp
from tensorproof.conformance.matrix.device import DeviceSubject


def _tail_of_47(op, x, kwargs):
    """Rows that end 47 past a block of 64 lose their last term."""
    if x.ndim and x.shape[-1] % 64 == 47 and kwargs["axis"] in (-1, x.ndim - 1):
        x = x[..., :-1]
    return op(x, **kwargs)


def _stride_of_minus_two(op, x, kwargs):
    """A last axis that steps back by two is read forward."""
    values = x.numpy()
    if x.ndim and x._spec.strides[-1] == -2:
        x = tp.asarray(values[..., ::-1], device="numpy")
    return op(x, **kwargs)


def _one_value(op, x, kwargs):
    """One bit pattern in 65,536 gives zero."""
    return tp.where(tp.equal(tp.bitcast(x, "uint16"), 0x0B6D), 0, op(x, **kwargs))


def _dies_on_three_unit_axes(op, x, kwargs):
    if x.ndim > 3 and x.shape[-3:] == (1, 1, 1) and x.shape[0] > 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    return op(x, **kwargs)


FAULTS = {
    "sum": _tail_of_47,
    "negative": _stride_of_minus_two,
    "tanh": _one_value,
    "abs": _dies_on_three_unit_axes,
}


class RarelyWrong(DeviceSubject):
    def __init__(self):
        super().__init__("numpy")

    def call(self, op, arguments):
        return FAULTS[op](getattr(tp, op), *arguments.args, arguments.kwargs)

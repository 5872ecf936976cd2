"""Devices named `flawed:<flaw>`: the numpy device, with one kernel replaced."""

from contextlib import contextmanager
from functools import cache

import numpy as np

from tensorproof.backends.numpy import NumpyBackend
from tensorproof.backends.numpy.table import TABLE, kernel
from tensorproof.kernels import devices, dtypes
from tensorproof.kernels.dispatch import Kernel, KernelTable

FLAWS = {}


def flaw(op):
    def register(builder):
        FLAWS[builder.__name__] = (op, builder)
        return builder

    return register


def _sound(call):
    return TABLE.build(call)[0].run


def _named(name, call, compute):
    return Kernel(name, kernel(call, compute).run)


@flaw("exp")
def exp(call):
    return _named("short_series", call, lambda x: np.exp(x) * (1 + 1e-4 * np.sin(x.clip(-9, 9))))


@flaw("exp")
def coarse_exp(call):
    return _named("coarse", call, lambda x: np.exp(x) * (1 + 0.02 * np.sin(7 * x.clip(-9, 9))))


@flaw("sum")
def leaning_sum(call):
    return _named("leans", call, lambda x: _sound(call)(x) * (1 + 1e-4))


@flaw("matmul")
def deep_tf32(call):
    def rounded(x):
        return ((np.ascontiguousarray(x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    if call.operands[0].shape[-1] < 3072:
        return _named("sound", call, _sound(call))
    return _named("tf32", call, lambda a, b: rounded(a) @ rounded(b))


@flaw("matmul")
def matmul(call):
    return _named("half_matmul", call, lambda a, b: _sound(call)(a.astype(np.float16), b))


@flaw("sum")
def sum(call):
    def compute(x):
        x = np.array(x)
        x.flat[-1:] = 0
        return _sound(call)(x)

    return _named("drops_the_last", call, compute)


@flaw("slice")
def slice(call):
    axis, length = call.attributes["axis"], call.attributes["length"]
    return Kernel("ignores_the_step", lambda x, start: x.take(range(start, start + length), axis))


@flaw("tanh")
def strides(call):
    return _named("reads_as_dense", call, lambda x: np.tanh(x.ravel("K").reshape(x.shape)))


@flaw("silu_backward")
def gradient(call):
    return _named("forgets_a_term", call, lambda g, x: g / (1 + np.exp(-x)))


@flaw("softmax")
def fused(call):
    def compute(x):
        terms = np.exp(x)
        return terms / terms.sum(call.attributes["axis"], keepdims=True)

    return _named("without_the_max", call, compute)


@flaw("write")
def write(call):
    return Kernel("one_early", lambda x, values, at: _sound(call)(x, values, np.maximum(at - 1, 0)))


@flaw("negative")
def in_place(call):
    return _named("in_place", call, lambda x: np.negative(x, out=x))


@flaw("exp")
def shape(call):
    return Kernel("flattens", lambda x: np.exp(x).ravel())


@flaw("index_select")
def clamps(call):
    axis = call.attributes["axis"]
    return _named("clamps", call, lambda x, index: x.take(index, axis, mode="clip"))


@flaw("exp")
def raises(call):
    return Kernel("typo", lambda x: np.exp(x) * call.attributes["axis"])


@flaw("exp")
def builder(call):
    return Kernel(call.attributes["axis"], np.exp)


@cache
def load(variant):
    backend = NumpyBackend()
    backend.device, backend.table = f"flawed:{variant}", KernelTable()
    if variant == "missing":
        backend.table.rows = {cell: row for cell, row in TABLE.rows.items() if cell[0] != "exp"}
        return backend
    op, build = FLAWS[variant]
    backend.table.register(op, [dtypes.float32])(build)
    backend.table = backend.table.then(TABLE)
    return backend


@contextmanager
def registered():
    devices.register_device("flawed", f"{__name__}:load", automatic=False)
    try:
        yield
    finally:
        del devices._built_in["flawed"]

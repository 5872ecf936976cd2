"""Kernels for the `device_with` fixture, and the cells that show their flaws."""

import numpy as np

from tensorproof.backends import Kernel
from tensorproof.backends.numpy.table import TABLE

EXP, SIGMOID, LOG = (f"{op}/float32/special" for op in ("exp", "sigmoid", "log"))


def after(change):
    """A builder whose kernel changes the sound result."""

    def build(call):
        sound = TABLE.build(call)[0].run
        return Kernel("mine", lambda *arrays: np.asarray(change(sound(*arrays))))

    return build


def uneven(y):
    with np.errstate(all="ignore"):
        return y * (1 + np.sin(y.clip(-9, 9)) / 100)


def statuses(report):
    return {cell["id"]: cell["status"] for cell in report.to_json()["cells"]}

"""Telling a kernel's own errors from those of running it without a GPU."""

import re
import traceback
from pathlib import PurePath

import torch

from tensorproof.conformance.verification.bounds.shadows import NoBound

_WANTS_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|Expected a cuda device|'CUDA' backend"
)
_CHECKS_DEVICE = re.compile(r"^assert\b.*(is_cuda|['\"]cuda['\"]|cuda\.is_available)")
# Where the interpreter states what a GPU requires too.
_REQUIREMENTS = ("validate", "materialize_pointers")


class CannotRun(NoBound):
    """The kernel needs what this machine lacks, which is no fault of the kernel."""


class Rejected(Exception):
    """Triton's compiler would refuse the kernel too."""


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")


def is_kernels_fault(error: BaseException) -> bool:
    """Of an error inside a launch. In doubt it is not, since Python is not Triton's compiler."""
    if isinstance(error, Rejected | NameError):
        return True
    last = traceback.extract_tb(error.__traceback__)[-1]
    folder = PurePath(last.filename).parts[-3:-1]
    if folder == ("triton", "runtime"):
        return last.name in _REQUIREMENTS
    if folder == ("triton", "language") or PurePath(last.filename).match("triton/_utils.py"):
        is_of_python = isinstance(error, AttributeError | TypeError | NotImplementedError)
        return not is_of_python and "_semantic" not in str(error)
    return isinstance(error, AssertionError)


def missing_gpu(error: BaseException) -> CannotRun | None:
    """What to say of an error in the code around a launch, if it only wants a GPU."""
    if torch.accelerator.is_available():
        return None
    if "0 active drivers" in str(error):
        remedy = "import Triton before the call, or set TRITON_INTERPRET=1"
        if not any(frame.name == "run" for frame in traceback.extract_tb(error.__traceback__)):
            remedy = "take the device from the inputs, and ask Triton's driver only on a GPU"
        return CannotRun(f"the kernel asks for Triton's driver, and there is no GPU: {remedy}")
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if _WANTS_GPU.search(str(error)) or _CHECKS_DEVICE.match(line):
        return CannotRun(
            f"the kernel asks for a GPU, and there is none ({summary(error)}): to run a Triton "
            "kernel here, take the device from its inputs, and do not assert that it is CUDA"
        )
    return None

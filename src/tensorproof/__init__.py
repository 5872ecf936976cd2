"""One small op set and one numeric contract, on every device.

PYTEST_DONT_REWRITE: we have a pytest plugin, so pytest would warn if we were imported before it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` itself takes time to import
import sys as _sys

# Whether this process is `tensorproof` or `python -m tensorproof`, and no user's program.
_program = "".join(_sys.orig_argv[-len(_sys.argv) :][:1])
_is_ours = _program.rpartition("/")[2] in ("tensorproof", "-mtensorproof")
_is_command = _is_ours and _sys.argv[:1] in ([_program], ["-m"])

# Python imports this file, and so NumPy, before any of the command's code can catch Ctrl-C. Until
# `main` begins there is nothing to save, so the signal may simply end the process.
if _is_command and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

import importlib as _importlib  # noqa: E402

from tensorproof.lazy import after_import as _after_import  # noqa: E402
from tensorproof.lazy import collector_paused as _collector_paused  # noqa: E402

with _collector_paused():
    from tensorproof import backends as backends
    from tensorproof import einops_backend as _einops_backend
    from tensorproof import kernels as _kernels
    from tensorproof.kernels import *  # noqa: F403
    from tensorproof.kernels.hints import module_hints as _module_hints
    from tensorproof.serialization.trees import load, save

__version__ = "0.1.0"
__all__ = ["load", "save"]
__all__ += _kernels.__all__

_sys.modules[f"{__name__}.random"] = _kernels.random
_sys.modules[f"{__name__}.tree"] = _kernels.tree

_after_import("einops._backends", _einops_backend.register)

_refuse = _module_hints(
    __name__,
    {
        "tensor from_numpy": "use tp.asarray",
        "cat concatenate": "use tp.concat",
        "transpose": "use tp.swapaxes or tp.permute",
        "clamp": "use tp.clip",
        "gather": "use tp.take_along_axis",
        "grad": "use tp.value_and_grad",
        "multinomial": "use tp.random.categorical, which takes logits",
        "randn rand": "draw from a key, as in tp.random.normal(tp.random.key(0), shape)",
        "manual_seed": "use nn.seed for modules, and tp.random.key for draws",
        "no_grad inference_mode": "nothing is recorded outside value_and_grad",
        "autocast": "use nn.mixed_precision",
        "compile": "use tp.capture",
    },
)


def __getattr__(name: str) -> object:
    """The subpackages load when they are first used."""
    if name in ("nn", "optim", "models", "conformance", "bench", "array_api"):
        return _importlib.import_module(f"{__name__}.{name}")
    return _refuse(name)

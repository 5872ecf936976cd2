"""Which launches are interpreted. Any other goes to the GPU, untouched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tensorproof.conformance.verification.verify.interpreter.errors import CannotRun, summary
from tensorproof.conformance.verification.verify.interpreter.patches import patch
from tensorproof.conformance.verification.verify.interpreter.record import Call


@contextmanager
def routed(session: Call) -> Iterator[None]:
    compiled_run, tuned_run = JITFunction.run, Autotuner.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not _is_interpreted(kernel):
            return compiled_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        session.record.version = triton.__version__
        try:
            broken = _broken_dtypes()
            from tensorproof.conformance.verification.verify.interpreter.launch import Launch

            if warmup:
                raise CannotRun("the kernel asks for its compiled code, and there is no GPU")
            launch = Launch(kernel, session.fill, broken, session.record.warn)
            launch.run(grid, args, kwargs)
        except CannotRun as error:
            session.obstacle = error
            raise
        session.note_launch(launch.memory.accesses, launch.memory.overrun)
        return None

    def run_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """Timing needs a driver. Nothing is cached, so a GPU later makes its own choice."""
        if len(tuner.configs) < 2 or not _is_interpreted(tuner):
            return tuned_run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        if len(configs) > 1:
            session.record.warn(
                f"only the first of the autotune configs of {tuner.base_fn.__name__} ran"
            )
        with ExitStack() as stack:
            patch(stack, tuner, "configs", configs[:1])
            return tuned_run(tuner, *args, **kwargs)

    with ExitStack() as stack:
        patch(stack, JITFunction, "run", run)
        patch(stack, InterpretedFunction, "run", run)
        patch(stack, Autotuner, "run", run_first_config)
        yield


def _is_interpreted(kernel: Any) -> bool:
    while not isinstance(kernel, JITFunction | InterpretedFunction):
        kernel = kernel.fn
    return isinstance(kernel, InterpretedFunction) or not _has_driver()


def _has_driver() -> bool:
    if torch.accelerator.is_available():
        return True
    try:
        return triton.runtime.driver.active is not None
    except RuntimeError:
        return False


@cache
def _broken_dtypes() -> frozenset[str]:
    """The mending reaches into Triton, so nothing is believed of it that has not been probed."""
    try:
        from tensorproof.conformance.verification.verify.interpreter import probe

        return probe.broken_dtypes()
    except Exception as error:
        raise CannotRun(
            f"the interpreter of Triton {triton.__version__} fails its probe "
            f"({summary(error)}): use a GPU, or Triton 3.9"
        ) from error

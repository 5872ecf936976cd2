"""One launch: its arguments as a compiled kernel gets them, and then each program in turn."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import TensorWrapper, _normalize_ty, mangle_type

from tensorproof.conformance.verification.verify.interpreter import language
from tensorproof.conformance.verification.verify.interpreter.builder import Builder
from tensorproof.conformance.verification.verify.interpreter.errors import (
    CannotRun,
    Rejected,
    is_kernels_fault,
    summary,
)
from tensorproof.conformance.verification.verify.interpreter.memory import Memory


class Launch:
    def __init__(
        self, kernel: Any, fill: int, broken: Collection[str], warn: Callable[[str], None]
    ) -> None:
        self._kernel, self._name = kernel, kernel.fn.__name__
        self.memory = Memory(self._name, fill)
        self._builder = Builder(self.memory, broken, warn)

    def run(self, grid: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        signature = inspect.signature(self._kernel.fn)
        # The others, such as num_warps, are the compiler's.
        named = {name: value for name, value in kwargs.items() if name in signature.parameters}
        bound = signature.bind(*args, **named)
        bound.apply_defaults()
        for hook in self._kernel.pre_run_hooks:
            hook(*args, **kwargs)
        sides = [int(side) for side in (grid(bound.arguments) if callable(grid) else grid)]
        if len(sides) > 3:
            raise ValueError(f"the grid of {self._name} has {len(sides)} axes, and may have 3")
        try:
            with language.interpreting(self._builder), np.errstate(all="ignore"):
                for name, value in bound.arguments.items():
                    annotation = _normalize_ty(signature.parameters[name].annotation)
                    if "constexpr" not in annotation:
                        bound.arguments[name] = self._argument(name, value, annotation)
                self._run_programs(bound, *sides)
        except CannotRun:
            raise
        except Exception as error:
            if is_kernels_fault(error):
                reason = error if isinstance(error, Rejected) else summary(error)
                raise InterpreterError(f"{reason}, in {self._place(error)}") from error
            raise CannotRun(
                f"Triton's interpreter cannot run {self._place(error)}: {summary(error)}"
            ) from error
        self.memory.copy_back()

    def _run_programs(
        self, bound: inspect.BoundArguments, x: int = 1, y: int = 1, z: int = 1
    ) -> None:
        program, args, kwargs = language.callee(self._kernel), bound.args, bound.kwargs
        self._builder.set_grid_dim(x, y, z)
        for index in itertools.product(range(z), range(y), range(x)):
            self._builder.set_grid_idx(*reversed(index))
            program(*args, **kwargs)

    def _argument(self, name: str, value: Any, annotation: str = "") -> Any:
        if isinstance(value, torch.Tensor | TensorWrapper):
            dtype = tl.str_to_ty(mangle_type(value), None)
            address = self.memory.add(value if isinstance(value, torch.Tensor) else value.base)
            return self._builder.tensor(np.array([address], np.uint64), dtype)
        if isinstance(value, bool | int | float):
            # Triton's own launcher leaves a float to Python, where it would not widen 16 bits.
            kind = annotation if annotation[:2] in ("fp", "bf") or annotation[1:].isdigit() else ""
            dtype = tl.str_to_ty(kind or mangle_type(value), None)
            return self._builder.tensor(np.array([value], self._builder.numpy_dtype(dtype)), dtype)
        if isinstance(value, tuple):
            items = [self._argument(name, item) for item in value]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if hasattr(value, "block_shape"):
            descriptor = interpreter._implicit_cvt(value)
            descriptor.handle.base = self._argument(name, value.base).handle
            return descriptor
        if hasattr(value, "data_ptr"):
            raise NotImplementedError(f"`{name}` is not a torch tensor")
        return value

    def _place(self, error: BaseException) -> str:
        file = self._kernel.fn.__code__.co_filename
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == file and frame.name != "<lambda>"]
        return f"{own[-1].name}, line {own[-1].lineno}" if own else self._name

"""A user's function as a subject."""

from collections.abc import Callable
from dataclasses import replace
from math import sqrt
from typing import Any

import numpy as np

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import NUMPY, Array, as_operand
from tensorproof.conformance.matrix.arrays import Arrays, ArraysSubject
from tensorproof.conformance.matrix.judge import Trial, Verdict
from tensorproof.conformance.matrix.results import Failure
from tensorproof.conformance.verification.check.binding import Binding

_DTYPE_ATTRIBUTES = ("dtype", "out_dtype")
_NEUTRAL = {"weight": np.ones, "bias": np.zeros}


class Declined(Exception):
    """The function returned NotImplemented."""


class _NotAnArray(Exception):
    """No TypeError, which an `errors` case would take for the function's own refusal."""


class FunctionSubject(ArraysSubject):
    """Judges cells of one `dtype`, which is also that of a scalar operand."""

    def __init__(
        self, fn: Callable[..., object], binding: Binding, arrays: Arrays, dtype: str, flushes: bool
    ) -> None:
        super().__init__(arrays)
        self.flushes_subnormals = flushes
        self._fn, self._binding, self._dtype = fn, binding, dtype

    def call(self, op: str, arguments: Arguments) -> object:
        given = self._binding.named(arguments)
        given |= self._stand_ins(op, given)
        for name, value in given.items():
            if name in _DTYPE_ATTRIBUTES:
                given[name] = self.load(np.zeros(1, NUMPY[value])).dtype
            elif CONTRACTS[op].pointwise and name in self._binding.operands:
                is_scalar = isinstance(value, int | float)
                given[name] = self.load(as_operand(value, self._dtype)) if is_scalar else value
        call = self._binding.call(given)
        result = self._fn(*call.args, **call.kwargs)
        if result is NotImplemented:
            raise Declined
        return result

    def read(self, tensor: object) -> Array:
        try:
            # A copy, or a function that reuses its output buffer would always agree with itself.
            return super().read(tensor).copy()
        except TypeError as error:
            raise _NotAnArray(str(error)) from None

    def kernel(self, op: str, arguments: Arguments) -> str:
        return name_of_function(self._fn)

    def interpret(self, trial: Trial, verdict: Verdict) -> Verdict:
        if verdict.failure is not None and isinstance(verdict.error, _NotAnArray):
            failure = Failure(trial.id, str(verdict.error), verdict.failure.inputs)
            return verdict._replace(failure=failure, error=None)
        if verdict.failure and self._binding.shows_no_names and "keyword" in str(verdict.error):
            reason = f"{verdict.failure.reason}; wrap fn in a lambda that names what it takes"
            return verdict._replace(failure=replace(verdict.failure, reason=reason))
        return verdict

    def _stand_ins(self, op: str, given: dict[str, Any]) -> dict[str, object]:
        """Values that mean the same as None, for a function that has no default to fall back on."""
        absent = [n for n in (*_NEUTRAL, "scale") if n not in given and self._binding.requires(n)]
        if not absent:
            return {}
        row = tuple(given["q" if op == "attention" else "x"].shape[-1:])
        return {
            name: self.load(_NEUTRAL[name](row, NUMPY[self._dtype]))
            if name in _NEUTRAL
            else 1 / sqrt(row[0])
            for name in absent
        }


def name_of_function(fn: Callable[..., object]) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))

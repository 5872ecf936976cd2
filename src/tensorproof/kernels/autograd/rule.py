"""How an op declares its gradient."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar

from tensorproof.kernels import dtypes
from tensorproof.kernels.dispatch import Call
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.tensor import Tensor


class Step:
    """An op that is about to run on operands of which some need a cotangent."""

    __slots__ = ("_needed", "_output", "_run", "call")

    def __init__(self, call: Call, needed: Collection[str], run: Callable[[], Any]) -> None:
        self.call = call
        self._needed = needed
        self._run = run
        self._output: Any = None

    def needs(self, *names: str) -> bool:
        """Whether a gradient must reach any of these operands."""
        return any(name in self._needed for name in names)

    @property
    def output(self) -> Any:
        """The op's result. A rule that computes it another way sets it, and the op is not run."""
        if self._output is None:
            self._output = self._run()
        return self._output

    @output.setter
    def output(self, value: Any) -> None:
        self._output = value


Pullback: TypeAlias = Callable[[Tensor], Any]
"""From the cotangent of the op's first output to an operand's. None stands for zeros.

The result may keep the axes over which the operand was broadcast, and be of any float dtype: the
tape sums and rounds it. Those for a tuple of operands come as a tuple.
"""

Pullbacks: TypeAlias = Mapping[Any, Pullback]
"""By an operand's name or position, or by a tuple of names that are computed together.

Only those that are needed are kept, and with them only the tensors that they close over. So none
may close over the step. An operand that is left out has no gradient, and raises if it needs one.
"""

GradientRule: TypeAlias = Callable[..., Pullbacks | None]
"""Takes a Step and all the op's arguments. None asks for the op's body to be differentiated."""

R = TypeVar("R", bound=GradientRule)

RULES: dict[str, GradientRule] = {}


def gradient_of(*ops: str) -> Callable[[R], R]:
    """Declare the gradient of these ops. A composite without one differentiates its body."""

    def register(rule: R) -> R:
        for op in ops:
            if RULES.setdefault(op, rule) is not rule:
                raise ValueError(f"the gradient of {op} is declared twice")
        return rule

    return register


def is_narrow(x: Tensor) -> bool:
    return dtypes.accumulator(x.dtype) is not x.dtype


def wide(x: Tensor) -> Tensor:
    """`widen`, without an op where there is nothing to do."""
    return cast(x, dtypes.float32) if is_narrow(x) else x


def unchanged(g: Tensor) -> Tensor:
    return g


def unrounded_output(step: Step, x: Tensor, op: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    """Gives `op(x)` later: the step's output, unless rounding to 16 bits has spoilt it."""
    if is_narrow(x):
        return lambda: op(wide(x))
    output: Tensor = step.output
    return lambda: output

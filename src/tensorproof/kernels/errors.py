"""The exceptions that are more than a built-in one."""

from typing import TypeAlias

IndexUser: TypeAlias = tuple[str, str]
"""An op, and its parameter that holds indices."""


class DeviceError(RuntimeError):
    """A known device cannot be used here. The message gives the cause and the remedy."""


class BrokenBackendError(DeviceError):
    """Another package's back end raised while it started. The cause is what it raised."""


class MissingKernelError(NotImplementedError):
    """A back end has no kernel for a primitive in this dtype."""


class GuardError(RuntimeError):
    """A kernel wrote outside its output."""


class AxisError(ValueError, IndexError):
    """An axis does not exist. It has both bases because NumPy's has, and callers catch either."""


class OutOfRangeError(IndexError):
    """A kernel met an index outside `[0, size)`.

    A kernel that raises at once knows only the two numbers. The dispatcher adds the user, so the
    message is the same whether a fused kernel or a composite's body found the index.
    """

    step = 0
    """Which kernel found it, where one call runs several."""

    def __init__(self, value: int, size: int, user: IndexUser | None = None) -> None:
        super().__init__(value, size)
        self.value = value
        self.size = size
        self.user = user

    def __str__(self) -> str:
        op, parameter = self.user or ("indexing", "index")
        return f"{op}: {self.value} in `{parameter}` is outside [0, {self.size})"


class NumericError(ArithmeticError):
    """Inside `tp.checked`, an op made NaN or inf of finite inputs, wrapped, or saturated."""

    def __init__(
        self, op: str, layers: tuple[str, ...], problem: str, operands: str, value: float
    ) -> None:
        super().__init__(op, layers, problem, operands, value)
        self.op = op
        self.layers = layers
        """The names given to `tp.layer` around the op, outermost first."""
        self.value = value
        """What did not fit. It is NaN or inf where float64 has no other answer either."""
        self._problem = problem
        self._operands = operands

    def __str__(self) -> str:
        place = f" in {' > '.join(self.layers)}" if self.layers else ""
        return f"{self.op}{place}: {self._problem}; got {self._operands}"

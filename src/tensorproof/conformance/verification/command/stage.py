"""What the worker is doing, which decides whose fault it is if it ends there."""

from typing import Literal, NamedTuple


class Stage(NamedTuple):
    whose: Literal["kernel", "reference", "ours"]
    # Follows "while", as in "while importing kernel.py".
    doing: str
    # The case of a call of the kernel, and otherwise "import" or "build" for its code.
    case: str = ""
    # Whether the verdict is in, and only its cause and a small case are still sought.
    is_diagnosis: bool = False


STARTING = Stage("ours", "starting")

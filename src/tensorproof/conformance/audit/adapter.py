"""How a library spells each op, as source text.

The audit runs that text and a finding's script prints it, so the two cannot drift apart.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from math import copysign, inf, isfinite
from typing import Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

from tensorproof.conformance.audit.causes import Cause, Convention
from tensorproof.conformance.contracts.common.cases import Arguments
from tensorproof.conformance.contracts.common.dtypes import Shape
from tensorproof.conformance.matrix.arrays import Arrays

_T = TypeVar("_T")

Spelling: TypeAlias = Callable[..., str]
"""Takes the op's arguments, with a Name for each tensor. Its last line is the result."""


@dataclass(frozen=True, repr=False)
class Name:
    """A tensor as a spelling sees it. It prints as its variable."""

    text: str
    dtype: str
    shape: Shape

    def __repr__(self) -> str:
        return self.text

    @property
    def ndim(self) -> int:
        return len(self.shape)


class _NotFinite(float):
    def __repr__(self) -> str:
        return f'float("{"-" * (copysign(1, self) < 0)}{abs(self)}")'


def number(value: object) -> object:
    """`value`, printing as source text even if it is inf or NaN."""
    return _NotFinite(value) if isinstance(value, float) and not isfinite(value) else value


class UnspelledError(NotImplementedError):
    """The library offers no way to ask for this call."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.reason)
        self.cause = cause


def unspelled(cause: Cause) -> NoReturn:
    raise UnspelledError(cause)


NO_CALL = Cause("missing", "no call for the op", "The library has no single call that does this.")
NO_SPELLING = Cause(
    "not-run",
    "the audit knows no call for the op",
    "The library's adapter neither spells the op nor says that the library lacks it.",
)
OWN_GENERATOR = Cause(
    "differs",
    "random numbers come from its own generator",
    "The contract fixes every bit that a key gives. The library documents other generators, so "
    "these cells are not run.",
)


NO_GRADIENTS = Cause("missing", "no gradients", "The library has no automatic differentiation.")

SEVERAL_RESULTS = ("split", "unstack", "topk")
"""The ops that give a tuple. Their gradient is that of its first tensor."""


class Sample(NamedTuple):
    """What an audit runs by default, where each new shape costs a compilation."""

    dtypes: Mapping[str, Sequence[str]]
    """By check. A check that is not here is left out."""
    cases: Mapping[str, int]
    """The most in a cell, by check. For any other check, one."""


class Compiler(NamedTuple):
    """Makes an adapter the compiled form of another, beside which each failure is judged."""

    eager: "Adapter"
    statements: str
    """They replace the function `f` by its compiled form, which must never fall back to eager."""
    probe: Callable[[Arrays], None]
    """Compiles something once before the run, and raises DeviceError if that cannot be done."""


class Call(NamedTuple, Generic[_T]):
    """Statements that leave the op's answer in `result`, and the tensors that they name."""

    source: str
    tensors: dict[str, _T]


@dataclass(frozen=True)
class Adapter:
    arrays: type[Arrays]
    title: str
    """The library's name in prose."""
    imports: Mapping[str, str]
    """The statement that brings in each name that the spellings use."""
    array: Callable[[str, str], str]
    """Source of an array, from that of nested lists and from a dtype's name."""
    calls: Mapping[str, Spelling]
    lacks: Collection[str] = ()
    """The ops for which the library has no call. Only these are reported as missing."""
    preload: tuple[str, ...] = ()
    """Modules that a process may import and then fork."""
    choose_device: Callable[[str], str] = field(default=lambda device: "")
    """Statements that make a device the default."""
    refusals: Mapping[str, Cause] = field(default_factory=dict)
    """Causes by a pattern in the library's error message. `{op}` in a title is filled in."""
    unchecked_writes: tuple[str, ...] = ()
    """Ops that write wherever a bad index points. The process is replaced after each such call."""
    conventions: Sequence[Convention] = ()
    gradient: Callable[[str], str] | None = None
    """From the list of `f`'s operands, statements that leave in `result` its value and then its
    gradients, with `cotangent` for weights."""
    gradient_conventions: Sequence[Convention] = ()
    single_results: Collection[str] = ()
    """Those of `SEVERAL_RESULTS` for which the library gives only the first."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that an audit sets before it imports the library, unless the user has."""
    sample: Sample | None = None
    compiler: Compiler | None = None
    calls_per_process: float = inf
    """For a library that keeps all it has compiled, until the process can map no more."""

    def spell(
        self,
        op: str,
        arguments: Arguments,
        kind: type[_T],
        describe: Callable[[_T], tuple[str, Shape]],
        varied: Sequence[int] = (),
    ) -> Call[_T]:
        """`kind` is the type of the tensors in `arguments`; `describe` gives dtype and shape.

        With `varied`, the call also takes the gradients for the tensors at those places.
        """
        if op in self.lacks:
            unspelled(NO_CALL)
        if op not in self.calls:
            unspelled(OWN_GENERATOR if op.startswith("random.") else NO_SPELLING)
        spelling, tensors = self.calls[op], {}

        def named(name: str, value: object) -> object:
            if isinstance(value, list):
                return [named(f"x{n}", item) for n, item in enumerate(value)]
            if not isinstance(value, kind):
                return number(value)
            tensors[name] = value
            return Name(name, *describe(value))

        code = spelling.__code__
        names = chain(code.co_varnames[: code.co_argcount], (f"x{n}" for n in count()))
        args = [*map(named, names, arguments.args)]
        kwargs = {name: named(name, value) for name, value in arguments.kwargs.items()}
        try:
            *statements, result = spelling(*args, **kwargs).split("\n")
        except UnspelledError:
            raise
        except Exception as error:  # The library was never asked, so it is not to blame.
            reason = f"The adapter's spelling raises {type(error).__name__}: {error}"
            unspelled(Cause("not-run", f"the adapter cannot spell some calls of {op}", reason))
        if not (varied or self.compiler):
            return Call("\n".join((*statements, f"result = {result}")), tensors)
        operands = ", ".join(name for n, name in enumerate(tensors) if n in varied or not varied)
        if varied and op in SEVERAL_RESULTS and op not in self.single_results:
            result = f"{result}[0]"
        lines = [f"def f({operands}):", *(f"    {s}" for s in (*statements, f"return {result}"))]
        if self.compiler:
            lines.append(self.compiler.statements)
        if not varied:
            lines.append(f"result = f({operands})")
        else:
            lines.append(self.gradient(operands) if self.gradient else unspelled(NO_GRADIENTS))
        return Call("\n".join(lines), tensors)


def keywords(**options: object) -> str:
    """Further arguments of a call. None and False are everyone's defaults, and are left out."""
    given = ((name, value) for name, value in options.items() if value is not None)
    return "".join(f", {name}={value!r}" for name, value in given if value is not False)


def along(x: Name, axis: int, subscript: object) -> str:
    """The text between the brackets that applies `subscript` to one axis."""
    return ":, " * (axis + x.ndim if axis < 0 else axis) + str(subscript)


def span(start: int | None = None, stop: int | None = None, step: int | None = None) -> str:
    parts = (start, stop) if step in (None, 1) else (start, stop, step)
    return ":".join("" if part is None else str(part) for part in parts)


def unary(prefix: str, *ops: str, **renamed: str) -> dict[str, Spelling]:
    def spelling(name: str) -> Spelling:
        return lambda x: f"{prefix}.{name}({x!r})"

    return {op: spelling(name) for op, name in ({op: op for op in ops} | renamed).items()}


def binary(prefix: str, *ops: str, **renamed: str) -> dict[str, Spelling]:
    def spelling(name: str) -> Spelling:
        return lambda a, b: f"{prefix}.{name}({a!r}, {b!r})"

    return {op: spelling(name) for op, name in ({op: op for op in ops} | renamed).items()}


def as_given(prefix: str, *ops: str, **renamed: str) -> dict[str, Spelling]:
    """For functions that take the op's own arguments. A keyword may have another name."""

    def spelling(op: str) -> Spelling:
        def spell(x: object, *others: object, **options: object) -> str:
            named = keywords(**{renamed.get(name, name): v for name, v in options.items()})
            return f"{prefix}.{op}({', '.join(map(repr, (x, *others)))}{named})"

        return spell

    return {op: spelling(op) for op in ops}


def like_calls(prefix: str, spell_dtype: Callable[[str], str]) -> dict[str, Spelling]:
    def spelling(op: str) -> Spelling:
        return lambda x, *value, dtype=None: (
            f"{prefix}.{op}({', '.join(map(repr, (x, *value)))}"
            f"{f', dtype={spell_dtype(dtype)}' if dtype else ''})"
        )

    return {op: spelling(op) for op in ("zeros_like", "ones_like", "full_like")}


ARITHMETIC = ("add", "subtract", "multiply", "divide", "floor_divide", "remainder")
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
LOGIC = ("logical_and", "logical_or", "logical_xor")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
FUNCTIONS = ("exp", "log", "log1p", "expm1", "log2", "reciprocal", "sqrt", "sin", "cos", "tanh")
SIMPLE = (
    "negative",
    "abs",
    "round",
    "floor",
    "ceil",
    "sign",
    "square",
    "isnan",
    "isinf",
    "isfinite",
    "logical_not",
)

ONE_AXIS = Cause(
    "differs",
    "some reductions take only one axis",
    "The library's call takes one axis or all of them, so the cases with several are not run.",
)
ASCENDING_ONLY = Cause(
    "differs",
    "sorts run only upward",
    "The library's sort has no option for descending order, so those cases are not run.",
)
FEWER_OPTIONS = Cause(
    "differs",
    "some calls take fewer options",
    "The library's call has no way to ask for some axes, counts or modes, so those are not run.",
)
NO_OUT_DTYPE = Cause(
    "missing", "matmul has no output dtype", "The result's dtype cannot be chosen in the call."
)
NO_KEY_LENGTH = Cause(
    "missing",
    "attention takes no key lengths",
    "The number of live keys can be given only by slicing or by a mask.",
)
ONE_MASK = Cause(
    "differs",
    "attention takes one kind of mask at a time",
    "The library's call takes a mask or is causal, so the cases that combine them are not run.",
)


def lacking_attention_options(**options: object) -> None:
    """For the options that a library's call lacks. One that is None was not asked for."""
    for name, value in options.items():
        if value is not None:
            reason = f"The library's fused attention has no `{name}`, so those cases are not run."
            unspelled(Cause("differs", f"attention takes no {name}", reason))


def lacking_narrow_keys(q: Name, k: Name) -> None:
    if q.dtype == "float32" and k.dtype in ("float16", "bfloat16"):
        title = "attention takes no 16-bit keys under float32 queries"
        reason = "Queries, keys and values must have one dtype, so those cases are not run."
        unspelled(Cause("differs", title, reason))


def one_axis(axis: int | Shape | None) -> int | None:
    return unspelled(ONE_AXIS) if isinstance(axis, tuple) else axis

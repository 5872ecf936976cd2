"""What calls, loops and Python's own operators mean inside a kernel. See `rewriting`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import triton.language as tl
from triton.language.core import is_builtin
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tensorproof.conformance.verification.verify.interpreter.builder import Builder
from tensorproof.conformance.verification.verify.interpreter.errors import Rejected
from tensorproof.conformance.verification.verify.interpreter.patches import patch
from tensorproof.conformance.verification.verify.interpreter.reductions import NotScalar, Tree
from tensorproof.conformance.verification.verify.interpreter.rewriting import rewritten

# Triton's own and not a new one, since its launcher leaves functions behind that are bound to it.
_SEMANTIC = interpreter.interpreter_semantic
_CORE = "triton.language.core"
_REWRITTEN = WeakKeyDictionary[FunctionType, FunctionType]()


@contextmanager
def interpreting(builder: Builder) -> Iterator[None]:
    with ExitStack() as stack:
        patch(stack, _SEMANTIC, "builder", builder)
        patch(stack, interpreter, "_get_np_dtype", builder.numpy_dtype)
        patch(stack, tl.dtype, "to_ir", lambda dtype, builder: dtype)
        patch(stack, tl.core, "reduce", _reduce)
        for kind in (JITFunction, InterpretedFunction):
            patch(stack, kind, "__call__", lambda kernel, *a, **k: callee(kernel)(*a, **k))
        for name, method in _tensor_methods().items():
            patch(stack, tl.tensor, name, method)
        try:
            yield
        except NotScalar as error:
            raise Rejected("a block of values is not a condition") from error


@cache
def _tensor_methods() -> dict[str, object]:
    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, _semantic: object = None, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        return call

    methods: dict[str, object] = {
        name: method(callee(member))
        for name, member in vars(tl.tensor).items()
        if is_builtin(member) or isinstance(member, JITFunction)
    }
    return methods | {
        "reduce": _reduce,
        "associative_scan": _scan,
        "T": property(lambda block: _SEMANTIC.permute(block, (1, 0))),
        "__str__": lambda block: str(block.handle.data),
    }


def callee(function: Any) -> Any:
    """What to call in place of `function`."""
    function = plain(function)
    if isinstance(function, JITFunction | InterpretedFunction):
        if function.fn not in _REWRITTEN:
            _REWRITTEN[function.fn] = rewritten(function.fn, sys.modules[__name__])
        return _REWRITTEN[function.fn]
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if (own := _OWN.get((module, name))) is not None:
        return own
    if module == "triton.language.extra.libdevice":  # It holds only the names.
        return partial(_from_libdevice, name)
    is_triton = isinstance(function, FunctionType | MethodType) and is_builtin(function)
    return partial(function, _semantic=_SEMANTIC) if is_triton else function


def _from_libdevice(name: str, *operands: Any) -> Any:
    try:
        return getattr(libdevice, name)(*operands, _semantic=_SEMANTIC)
    except KeyError:
        dtypes = ", ".join(str(_SEMANTIC.to_tensor(operand).dtype) for operand in operands)
        raise Rejected(f"libdevice has no {name} of {dtypes}") from None


def plain(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def assigned(value: Any) -> Any:
    """A number becomes a tensor."""
    return _SEMANTIC.to_tensor(value, False)


def unpacked(values: Any) -> list[Any]:
    return [assigned(value) for value in values]


def truth(value: Any) -> bool:
    value = plain(value.condition if isinstance(value, tl.condition) else value)
    if not isinstance(value, tl.tensor):
        return bool(value)
    if value.handle.data.size > 1:
        raise NotScalar
    return bool(value.handle.data.item())


def negated(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _logical(method: str, decisive: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts it short."""
    tensors = []
    for operand in operands:
        if isinstance(value := plain(operand()), tl.tensor):
            tensors.append(value)
        elif bool(value) is decisive:
            return value
    return reduce(getattr(tl.tensor, method), tensors) if tensors else value


both, either = partial(_logical, "logical_and", False), partial(_logical, "logical_or", True)


def _extreme(of_numbers: Callable[..., Any], of_tensors: Any, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(callee(of_tensors), values)
    return of_numbers(*map(plain, values))


def _static_range(arg1: Any, arg2: Any = None, step: Any = None, **_: object) -> range:
    ends = [plain(end) for end in ((0, arg1) if arg2 is None else (arg1, arg2))]
    return range(ends[0], ends[1], 1 if step is None else plain(step))


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: object, **__: object) -> Any:
    """Its variable is a tensor, so it has methods, and overflows as on a GPU."""
    given = [*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step]
    tensors = [_SEMANTIC.to_tensor(value) for value in given]
    if not all(tensor.dtype.is_int() for tensor in tensors):
        raise Rejected("the bounds and the step of a loop must be integers")
    dtype = reduce(_SEMANTIC.integer_promote_impl, (tensor.dtype for tensor in tensors))
    steps = range(*(tensor.handle.data.item() for tensor in tensors))
    return (_SEMANTIC.scalar_constant(value, dtype) for value in steps)


def _static_assert(cond: Any, msg: Any = "") -> None:
    if not truth(cond):
        raise Rejected(f"a static assertion fails: {plain(msg)}".removesuffix(": "))


def _hint(input: Any, values: object) -> Any:
    return input


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: object) -> Any:
    tree = Tree(_SEMANTIC.builder, input, plain(combine_fn), callee(combine_fn))
    return tree.reduce(plain(axis), plain(keep_dims))


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: object) -> Any:
    tree = Tree(_SEMANTIC.builder, input, plain(combine_fn), callee(combine_fn))
    return tree.scan(plain(axis), plain(reverse))


# Those that Triton's compiler handles itself, by module and name.
_OWN: dict[tuple[str | None, str], Callable[..., Any]] = {
    ("builtins", "range"): _range,
    ("builtins", "min"): partial(_extreme, min, tl.minimum),
    ("builtins", "max"): partial(_extreme, max, tl.maximum),
    # Triton's own launcher leaves this in place of associative_scan.
    ("triton.runtime.interpreter", "_new_scan"): _scan,
    (_CORE, "range"): _range,
    (_CORE, "static_range"): _static_range,
    (_CORE, "static_assert"): _static_assert,
    (_CORE, "reduce"): _reduce,
    (_CORE, "associative_scan"): _scan,
    **{(_CORE, name): _hint for name in ("multiple_of", "max_contiguous", "max_constancy")},
}

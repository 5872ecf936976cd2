"""Turning a declared op into the function that users call.

Small tensors spend most of their time in Python, so calls of the two commonest forms go from their
arguments to a cached plan without binding them. Anything unusual takes `Op.apply`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import wraps
from threading import get_ident
from time import perf_counter_ns
from typing import Any, TypeVar, cast

from tensorproof.kernels.constants import constant
from tensorproof.kernels.detours import detours
from tensorproof.kernels.op import Op, Rule
from tensorproof.kernels.plan import Outputs, Plan, interceptor
from tensorproof.kernels.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Outputs])

_NUMBERS = (float, int)


def _are_exact(arguments: Iterable[object]) -> bool:
    """The cache tells 6 from 6.0 and 1 from True, but not inside a tuple."""
    for argument in arguments:
        if isinstance(argument, tuple):
            for part in argument:
                if type(part) is not int:
                    return False
    return True


def with_short_cuts(
    op: Op,
    plan_as_called: Callable[..., Plan],
    obstacles: Sized,
    detour: Callable[[Sequence[object], Mapping[str, object]], Outputs],
) -> Callable[..., Outputs]:
    """`op` as a function, whose calls go to `detour` while there are `obstacles`.

    A profile makes a second one over timed plans, so that it times the way that calls really take.
    """
    bind, apply, current_interceptor = op.bind, op.apply, interceptor.get
    take_numbers, takes_no_tuple = op.take_numbers, not op.take_tuples

    def general(*args: object, **kwargs: object) -> Outputs:
        return detour(args, kwargs) if obstacles else apply(bind(args, kwargs))

    def of_one_tensor(*args: object, **kwargs: object) -> Outputs:
        if obstacles:
            return detour(args, kwargs)
        if (
            args
            and type(x := args[0]) is Tensor
            and x._lease is None is current_interceptor()
            and (takes_no_tuple or len(args) == 1 or _are_exact(args))
            and (takes_no_tuple or not kwargs or _are_exact(kwargs.values()))
        ):
            try:
                plan = plan_as_called(x._spec, *args[1:], **kwargs)
            except TypeError:
                pass  # A list cannot be a key, and any other mistake is about to be found again.
            else:
                if plan.is_direct:
                    return Tensor(plan.output, plan.run(x._array))
        return apply(bind(args, kwargs))

    def of_two_tensors(*args: Any, **kwargs: object) -> Outputs:
        if obstacles:
            return detour(args, kwargs)
        if len(args) < 2:
            return apply(bind(args, kwargs))
        a, b = args[0], args[1]
        if type(a) is not type(b) and take_numbers and len(args) == 2:
            try:
                if type(a) is Tensor and type(b) in _NUMBERS and 1 in take_numbers:
                    b = constant(b, a._spec.dtype, a._spec.device)
                elif type(b) is Tensor and type(a) in _NUMBERS and 0 in take_numbers:
                    a = constant(a, b._spec.dtype, b._spec.device)
            except (TypeError, ValueError, OverflowError):
                pass
            args = a, b
        if (
            type(a) is Tensor is type(b)
            and (a._lease is None or not a._lease.expired)
            and (b._lease is None or not b._lease.expired)
            and current_interceptor() is None
            and (takes_no_tuple or _are_exact((*args, *kwargs.values())))
        ):
            try:
                if kwargs or len(args) > 2:
                    plan = plan_as_called(a._spec, b._spec, *args[2:], **kwargs)
                else:
                    plan = plan_as_called(a._spec, b._spec)
            except TypeError:
                pass
            else:
                if plan.is_direct:
                    return Tensor(plan.output, plan.run(a._array, b._array))
                if plan.kernel is not None:
                    return plan.execute(args, (a._array, b._array), None)
        return apply(bind(args, kwargs))

    if op.offsets or op.is_variadic:
        return general
    return {(0,): of_one_tensor, (0, 1): of_two_tensors}.get(tuple(op.operands), general)


def _as_function(op: Op, declaration: F) -> F:
    def detour(args: Sequence[object], kwargs: Mapping[str, object]) -> Outputs:
        start = perf_counter_ns()  # at once, since a small op takes only a microsecond
        if timer := detours.get(get_ident()):
            return timer.call(op.name, args, kwargs, start)
        return op.apply(op.bind(args, kwargs))

    return cast(F, wraps(declaration)(with_short_cuts(op, op.plan_as_called, detours, detour)))


def primitive(
    rule: Rule, *, index: str | None = None, keyed_by: str | None = None
) -> Callable[[F], F]:
    """Declare an op that every back end implements. The function gives only its signature.

    `index` names the parameter that holds indices. `keyed_by` names the one whose dtype selects
    the kernel, if not the first; "result" means the output's.
    """
    return lambda f: _as_function(Op(f, rule, is_primitive=True, index=index, keyed_by=keyed_by), f)


def composite(
    rule: Rule, *, index: str | None = None, keyed_by: str | None = None
) -> Callable[[F], F]:
    """Declare an op whose body, written in other ops, runs where no fused kernel does."""
    return lambda f: _as_function(
        Op(f, rule, is_primitive=False, index=index, keyed_by=keyed_by), f
    )

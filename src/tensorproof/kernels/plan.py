"""A plan: an op, decided once for operands of given specs, and ready to run on any such."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from tensorproof.kernels.dispatch import Call, Kernel
from tensorproof.kernels.errors import IndexUser, OutOfRangeError
from tensorproof.kernels.scopes import Scope, run_with
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Lease, Tensor

T = TypeVar("T")

Outputs: TypeAlias = Tensor | tuple[Tensor, ...]
"""What an op returns."""

_index_user: ContextVar[IndexUser | None] = ContextVar("index_user", default=None)


def index_user(call: Call) -> IndexUser:
    """Whom a bad index in `call` is blamed on now: the outermost running op that takes indices.

    A device that finds the index only later must ask when the kernel is launched.
    """
    return _index_user.get() or (call.op, call.index_parameter or "index")


def run_for(user: IndexUser, run: Callable[..., T], arguments: Sequence[object]) -> T:
    """Run a body or a kernel, and blame `user` for any bad index in it."""
    try:
        return run_with(_index_user, user, run, *arguments)
    except OutOfRangeError as error:
        error.user = error.user or user
        raise


@dataclass(frozen=True, slots=True)
class Plan:
    call: Call
    kernel: Kernel | None
    """None where the op's body runs."""
    declined: tuple[str, ...]
    run: Callable[..., Any]
    """The kernel's function on arrays, or else the body on the op's arguments."""
    output: Spec
    is_view: bool
    is_direct: bool
    """Whether `run` takes the arrays to the one output array, with nothing else to do."""

    def execute(
        self, arguments: Sequence[object], arrays: Sequence[Any], lease: Lease | None
    ) -> Outputs:
        if self.kernel is None:
            body: Callable[..., Outputs] = self.run
            if self.call.index_parameter is None:
                return body(*arguments)
            return run_for(index_user(self.call), body, arguments)
        try:
            result = self.run(*arrays)
        except OutOfRangeError as error:
            error.user = error.user or index_user(self.call)
            raise
        if type(result) is tuple:
            return tuple(map(Tensor, self.call.outputs, result))
        return Tensor(self.output, result, lease if self.is_view else None)


Interceptor: TypeAlias = Callable[[Plan, Sequence[object], Callable[[], Outputs]], Outputs]
"""Gets each op's plan, its arguments, and a function that runs it. Returns the op's result."""

interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


def intercept(handler: Interceptor) -> Scope:
    """Pass this thread's ops, those inside composites too, through `handler`.

    This is the one hook for all that watches or replaces execution. Handlers nest: the inner one
    runs first, and its `proceed` leads to the outer one. Ops that a handler calls itself are seen
    only by those outside it.
    """
    return Scope(interceptor, lambda outer: partial(_nested, outer, handler))


def _nested(
    outer: Interceptor | None,
    handler: Interceptor,
    plan: Plan,
    arguments: Sequence[object],
    proceed: Callable[[], Outputs],
) -> Outputs:
    run = partial(run_with, interceptor, interceptor.get(), proceed)
    onward = partial(outer, plan, arguments, run) if outer else run
    return run_with(interceptor, outer, handler, plan, arguments, onward)

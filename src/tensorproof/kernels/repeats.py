"""A short cut for functions of several ops, which is to run the kernels that they ran before.

On small tensors, checking arguments and finding plans take longer than the kernels do. Whatever
watches ops sees them as ever.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar, cast

from tensorproof.kernels.detours import detours
from tensorproof.kernels.devices import chosen_device
from tensorproof.kernels.errors import OutOfRangeError
from tensorproof.kernels.plan import Outputs, Plan, interceptor
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor
from tensorproof.kernels.views import PLAIN, known_view, remember
from tensorproof.kernels.watching import Watcher

F = TypeVar("F", bound=Callable[..., Tensor])

# A repeat frees nothing until its end, and past this it would save no time worth having.
_MOST_BYTES = 1 << 22
_LONGEST_SEQUENCE = 32
_INTEGER = frozenset({int})

_Step: TypeAlias = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]]]
"""A function of arrays, and what picks them from the values so far. Its result is appended."""
_Repeat: TypeAlias = tuple[list[Any], list[_Step], Spec]
"""The constants, whose arrays follow those of the arguments, the steps, and the result's spec."""


def _describe(arguments: Iterable[Any], key: list[object], arrays: list[Any]) -> bool:
    """Add all that decides the ops to `key`, and the tensors' data to `arrays`, if that can be."""
    for argument in arguments:
        kind = type(argument)
        if kind in PLAIN:
            key.append(argument)
        elif kind is Tensor:
            if argument._lease is not None and argument._lease.expired:
                return False
            key.append(argument._spec)
            arrays.append(argument._array)
        elif kind is tuple and _INTEGER.issuperset(map(type, argument)):
            key.append(argument)
        elif kind is tuple or kind is list:
            key += kind, len(argument)
            if len(argument) > _LONGEST_SEQUENCE or not _describe(argument, key, arrays):
                return False
        elif kind is float or kind is bool:
            # As numbers, 0.0 would pass for -0.0, and NaN would never be found again.
            key += kind, float(argument).hex()
        else:
            return False
    return True


class _Trace(Watcher):
    """The kernels that one call runs, on stand-ins that tell equal arguments apart."""

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._calls: list[tuple[Plan, list[Tensor], Tensor]] = []
        self._is_plain = True

    def stand_in(self, argument: Any) -> Any:
        if type(argument) is Tensor:
            self._inputs.append(Tensor(argument._spec, argument._array, argument._lease))
            return self._inputs[-1]
        is_sequence = type(argument) in (tuple, list)
        return type(argument)(map(self.stand_in, argument)) if is_sequence else argument

    def __call__(
        self, plan: Plan, arguments: Sequence[object], proceed: Callable[[], Outputs]
    ) -> Outputs:
        made = proceed()
        if plan.kernel is not None and self._is_plain:
            size = sum(out._spec.nbytes for p, _, out in self._calls if not p.is_view)
            self._is_plain = plan.call.op != "write" and isinstance(made, Tensor)
            self._is_plain &= size + plan.output.nbytes * (not plan.is_view) <= _MOST_BYTES
            if self._is_plain:
                operands = [x for x in arguments if isinstance(x, Tensor)]
                self._calls.append((plan, operands, cast(Tensor, made)))
        return made

    def on_read(self, tensor: Tensor, user: str) -> None:
        # A tensor may stand for a size or an axis, and then its spec does not decide the ops.
        self._is_plain = False

    def repeat_of(self, result: Tensor) -> _Repeat | None:
        """None unless `result` is in new memory, on a back end that repeats views."""
        if not self._is_plain or known_view(result, result) is None:
            return None
        roots: dict[int, Tensor] = {}
        for plan, operands, made in self._calls:
            roots[id(made)] = roots.get(id(operands[0]), operands[0]) if plan.is_view else made
        if id(roots.get(id(result))) not in roots:
            return None

        # A chain of views is one view of its root, and most of its links are then not needed.
        needed, calls = {id(result): result}, []
        for plan, operands, made in reversed(self._calls):
            if needed.pop(id(made), None) is None:
                continue
            run, sources = plan.run, operands
            if plan.is_view:
                sources = [roots[id(made)]]
                if (view := known_view(sources[0], made)) is None:
                    return None
                run = view[1]
            needed |= {id(source): source for source in sources}
            calls.append((run, sources, made))
        calls.reverse()

        given = {id(x) for x in self._inputs}
        constants = [x for x in needed.values() if id(x) not in given]
        if any(x.ndim for x in constants):
            return None
        values = [*self._inputs, *constants, *(made for _, _, made in calls)]
        places = {id(x): place for place, x in enumerate(values)}
        steps = [(run, _picker([places[id(x)] for x in sources])) for run, sources, _ in calls]
        return [x._array for x in constants], steps, result._spec


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def repeatable(function: F) -> F:
    """Decorate a function whose ops follow from specs and plain values, unless it reads data.

    A call is traced when it comes for the second time, so one that never returns costs little.
    """
    known: dict[object, _Repeat | bool] = {}
    """Or else whether a trace is still worth a try."""
    current_interceptor = interceptor.get

    def traced(key: object, args: Sequence[object], kwargs: dict[str, object]) -> Tensor:
        trace = _Trace()
        args = [trace.stand_in(argument) for argument in args]
        kwargs = {name: trace.stand_in(argument) for name, argument in kwargs.items()}
        result = trace.watch(partial(function, *args, **kwargs))
        remember(known, key, trace.repeat_of(result) or False)
        return result

    @wraps(function)
    def short_cut(*args: Any, **kwargs: Any) -> Tensor:
        if detours or current_interceptor() is not None:
            return function(*args, **kwargs)
        parts: list[object] = [dict, len(kwargs), *kwargs] if kwargs else []
        values: list[Any] = []
        if not _describe((*args, *kwargs.values()) if kwargs else args, parts, values):
            return function(*args, **kwargs)
        if not values and kwargs.get("device") is None:
            parts.append(chosen_device.get())
        repeat = known.get(key := tuple(parts))
        if type(repeat) is tuple:
            constants, steps, output = repeat
            values += constants
            try:
                for run, pick in steps:
                    values.append(run(*pick(values)))
            except OutOfRangeError:
                pass  # The ops find it again, and know whom to blame.
            else:
                return Tensor(output, values[-1])
        elif repeat:
            return traced(key, args, kwargs)
        result = function(*args, **kwargs)
        if repeat is None:
            remember(known, key, True)
        return result

    return cast(F, short_cut)

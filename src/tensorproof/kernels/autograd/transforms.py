"""Gradients of functions: of a scalar, and the vector-Jacobian product of any."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from tensorproof.kernels import dtypes, rules, tree
from tensorproof.kernels.autograd.cotangent import Cotangent
from tensorproof.kernels.autograd.tape import Tape, is_stopped
from tensorproof.kernels.constants import constant
from tensorproof.kernels.detours import timed_as
from tensorproof.kernels.operators import Operators
from tensorproof.kernels.ops.casting import cast
from tensorproof.kernels.ops.layout import contiguous, zeros_view
from tensorproof.kernels.scopes import Arguments, run_with
from tensorproof.kernels.spec import Spec
from tensorproof.kernels.tensor import Tensor, as_tensor, boxed_like
from tensorproof.kernels.variable import Variable
from tensorproof.kernels.views import is_unwatched

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
P = ParamSpec("P")


class WithGradient(Protocol[P, R_co]):
    """What `value_and_grad` gives. The gradient has the form of the first argument."""

    @overload
    def __call__(
        self, inputs: Tensor, /, *args: P.args, **kwargs: P.kwargs
    ) -> tuple[R_co, Tensor]: ...

    @overload
    def __call__(
        self, inputs: Mapping[str, Tensor], /, *args: P.args, **kwargs: P.kwargs
    ) -> tuple[R_co, dict[str, Tensor]]: ...

    @overload
    def __call__(
        self, inputs: object, /, *args: P.args, **kwargs: P.kwargs
    ) -> tuple[R_co, Any]: ...


class Traced(Generic[R]):
    """One run of a function under a tape that follows the tensors `sources`."""

    def __init__(self, sources: Sequence[Tensor], work: Callable[[], R]) -> None:
        self.tape = tape = Tape()
        self._sources = [tape.cotangent_of(x) or tape.trace(x) for x in sources]
        self.returned = tape.watch(work)
        if tape.refusal is not None:  # A thread's error need not have reached the function.
            raise tape.refusal

    def pull_back(
        self, seeds: Iterable[tuple[Cotangent | None, Tensor | None]], keep: bool = False
    ) -> list[Tensor | None]:
        """The sources' cotangents, from those of the outputs. None stands for zeros."""
        for seed, cotangent in seeds:
            if seed is not None and cotangent is not None:
                seed.add(cotangent)
        timed_as("backward pass", self.tape.run_backward, keep)
        totals = {source: source.take() for source in dict.fromkeys(self._sources)}
        return [totals[source] for source in self._sources]


def _traced(
    user: str, name: str, inputs: object, fn: Callable[[Any], R]
) -> tuple[Traced[R], object]:
    """The run of `fn(inputs)`, and the specs of `inputs` in their form."""
    sources: list[Tensor] = []

    def source(leaf: Tensor, path: str) -> Tensor:
        with rules.errors_of(user):
            if hasattr(leaf, "trainable_parameters"):
                raise TypeError(f"`{name}{path}` is a module; use nn.value_and_grad(model, fn)")
            spec = rules.spec_of(leaf, name + path)
            if not spec.dtype.is_float:
                raise TypeError(
                    f"`{name}{path}` is {spec}, and only floats have gradients; "
                    "pass it in another way"
                )
            if isinstance(leaf, Variable):  # which is followed wherever `fn` reads it
                leaf._make_writable()
            else:  # It gets an identity of its own, since `fn` may reach it in other ways too.
                leaf = boxed_like(leaf, alias(leaf))
        sources.append(as_tensor(leaf))
        return leaf

    with rules.errors_of(user):
        specs = tree.map(lambda leaf: getattr(leaf, "_spec", leaf), inputs)
    inputs = tree.map_leaves(source, inputs)
    return Traced(sources, partial(fn, inputs)), specs


def _gradients(specs: object, cotangents: list[Tensor | None]) -> Any:
    remaining = iter(cotangents)

    def gradient(spec: Spec) -> Tensor:
        total = next(remaining)
        total = zeros_view(spec, spec.shape) if total is None else total
        return total if total.is_contiguous else contiguous(total)

    return tree.map(gradient, specs)


def require_function(user: str, fn: object, name: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{user}: `{name}` must be a function, got {type(fn).__name__}")


def value_and_grad(
    fn: Callable[Concatenate[Any, P], R], has_aux: bool = False
) -> WithGradient[P, R]:
    """A function that gives `fn`'s value and its gradient with respect to the first argument.

    That argument is a float tensor or variable, or any nesting of dicts, lists and tuples of them,
    and the gradient has the same form. `fn` returns a 0-d float tensor. With `has_aux` it returns
    that and anything else as a pair, and the result is `((value, aux), gradient)`.
    """
    require_function("value_and_grad", fn)
    with rules.errors_of("value_and_grad"):
        has_aux = rules.as_flag(has_aux, "has_aux")

    @wraps(fn)
    def with_gradient(inputs: object, /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, Any]:
        run, specs = _traced(
            "value_and_grad", "first argument", inputs, lambda x: fn(x, *args, **kwargs)
        )
        with rules.errors_of("value_and_grad"):
            value = value_in(run.returned, has_aux)
        seed = run.tape.seed_of(value), constant(1.0, value.dtype, value.device)
        return run.returned, _gradients(specs, run.pull_back([seed]))

    return with_gradient


def vjp(
    fn: Callable[[*Arguments], R], *primals: *Arguments
) -> tuple[R, Callable[[object], tuple[Any, ...]]]:
    """`fn(*primals)`, and its vector-Jacobian product as a function.

    The primals and the result are tensors, or nestings of them. That function takes cotangents in
    the result's form, with None for zeros, and gives a tuple with a gradient for each primal. It
    can be called many times, and keeps what the backward pass needs for as long as it lives.
    """
    require_function("vjp", fn)
    run, specs = _traced("vjp", "primals", primals, lambda inputs: fn(*inputs))
    outputs = tensors_in(run.returned, "vjp")
    seeds = [run.tape.seed_of(output) for output in outputs]

    def pullback(cotangents: object) -> tuple[Any, ...]:
        given = matching_cotangents("vjp", "cotangents", run.returned, cotangents)
        gradients: tuple[Any, ...] = _gradients(
            specs, run.pull_back(zip(seeds, given, strict=True), keep=True)
        )
        return gradients

    return run.returned, pullback


def tensors_in(returned: object, user: str) -> list[Tensor]:
    """A function's results. One inside any other object would lose its gradient."""
    with rules.errors_of(user):
        tree.map_leaves(lambda leaf, path: rules.spec_of(leaf, f"result{path}"), returned)
    return [as_tensor(leaf) for leaf in tree.leaves(returned)]


def matching_cotangents(user: str, name: str, values: object, given: object) -> list[Tensor | None]:
    """For each leaf of `values`, its part of `given`. That is None unless it is a float tensor."""
    found: list[Tensor | None] = []

    def match(value: object, path: str, cotangent: Tensor | None) -> None:
        if cotangent is None or not (isinstance(value, Operators) and value.dtype.is_float):
            return found.append(None)
        spec = rules.spec_of(cotangent, name + path)
        rules.require_shape(spec, value.shape, name + path)
        rules.require_dtype(spec, dtypes.FLOATS, name + path)
        found.append(as_tensor(cotangent))

    with rules.errors_of(user):
        tree.map_leaves(match, values, given)
    return found


def stop_gradient(x: Tensor) -> Tensor:
    """`x` as a constant to `value_and_grad`. Nothing is copied."""
    if is_unwatched(x):
        return Tensor(x._spec, x._array, x._lease)
    with rules.errors_of("stop_gradient"):
        rules.spec_of(x)
    return run_with(is_stopped, True, alias, x)


def alias(x: Tensor) -> Tensor:
    """By an op, so that the interceptors further out know the two for the same."""
    return cast(x, x.dtype)


def value_in(returned: Any, has_aux: bool) -> Tensor:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError("with `has_aux`, the function must return a pair, (value, aux)")
    value = as_tensor(returned[0] if has_aux else returned)
    needs = "the function must return a 0-d float tensor"
    if type(value) is not Tensor:
        remedy = "; to return more, pass has_aux=True" if is_pair and not has_aux else ""
        raise TypeError(f"{needs}, got {type(value).__name__}{remedy}")
    if not value.dtype.is_float:
        raise TypeError(f"{needs}, got {value._spec}")
    if value.ndim:
        raise ValueError(f"{needs}, got {value._spec}; reduce it with tp.sum or tp.mean")
    return value

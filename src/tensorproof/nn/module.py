"""A module: a tree of parameters and submodules, with a `forward`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Protocol, Self, TypeVar

from tensorproof import kernels as tp
from tensorproof.kernels import rules
from tensorproof.kernels.convert import TensorLike
from tensorproof.kernels.detours import Timer, detours, timer_here
from tensorproof.kernels.dtypes import DTypeLike
from tensorproof.kernels.hints import add_hints
from tensorproof.kernels.layers import has_named_layer, in_module, module_names
from tensorproof.kernels.parameter import Parameter
from tensorproof.kernels.plan import interceptor
from tensorproof.kernels.scopes import Scope
from tensorproof.nn.members import Node, has_wrapper, members_of, refuse_hiding, walk, with_members
from tensorproof.nn.moving import destination, move_parameters, moved_plain, require_fit
from tensorproof.nn.state import IncompatibleKeys, Slot, load_slots, state_of

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

_switching: ContextVar[tuple[int, ...]] = ContextVar("switching_mode", default=())


class _HasForward(Protocol[P, R_co]):
    """By this a type checker gives the call of a module the signature of its `forward`."""

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def _announce_use(self) -> None: ...

    def _as_running(self) -> Scope: ...


def _call_named(
    module: _HasForward[..., R_co],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    timer: Timer | None,
) -> R_co:
    module._announce_use()
    if has_named_layer():
        return module.forward(*args, **kwargs)
    with timer.unseen(module._as_running) if timer else module._as_running():
        return module.forward(*args, **kwargs)


class Buffer(Parameter):
    """State that is saved with a module and never trained, such as a running mean."""

    __slots__ = ()

    def __init__(self, x: tp.Tensor) -> None:
        super().__init__(x, requires_grad=False)


class Module(Node):
    """Subclass it, set parameters and submodules as attributes, and define `forward`.

    Those may also stand in lists, tuples and dicts, which give names such as "layers.0.weight".
    """

    _entry_points: ClassVar[tuple[str, ...]] = ("forward",)
    training = True
    transposed: ClassVar[tuple[str, ...]] = ()
    """The parameters that state dicts and checkpoints hold with their axes reversed."""
    joined: ClassVar[tuple[str, ...]] = ()
    """Linear layers that `joined_linear` gets, whose weights a loader then lays end to end."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self: _HasForward[P, R_co], *args: P.args, **kwargs: P.kwargs) -> R_co:
        if detours and (timer := timer_here()):
            return timer.span("modules", partial(_call_named, self, args, kwargs, timer))
        if interceptor.get() is None:
            return self.forward(*args, **kwargs)
        return _call_named(self, args, kwargs, None)

    if not TYPE_CHECKING:  # to which it would allow any attribute

        def __setattr__(self, name: str, value: object) -> None:
            old = vars(self).get(name)
            if isinstance(old, Parameter) and isinstance(value, tp.Tensor):
                if isinstance(old, Buffer):
                    return old.assign(value)
                raise TypeError(
                    f"`{name}` is a Parameter, and a tensor in its place would be neither trained "
                    f"nor saved; use .{name}.assign(x), or set it to nn.Parameter(x)"
                )
            refuse_hiding(name, value)
            super().__setattr__(name, value)

    def _state(self) -> Sequence[object]:
        """The same before the first `eval` as after the `train` that follows it."""
        own = {"training": self.training, **vars(self)}
        return (*own, *own.values())

    def __getstate__(self) -> object:
        if has_wrapper(vars(self)):  # Python does not copy a function.
            raise TypeError(
                f"a copy of this {type(self).__name__} would share the parameters of a wrapped "
                "submodule; copy it before you wrap that, or call tp.checkpoint in `forward`"
            )
        return super().__getstate__()

    def _as_running(self) -> Scope:
        """Tell `checked`, `profile` and `trace` its name."""
        if (name := module_names.get().get(id(self))) is None:
            names = {id(module): path for path, module in self.named_modules()}
            return Scope(module_names, lambda outer: {**names, **outer})
        return in_module(name)

    def _members(self) -> list[tuple[str, object]]:
        """The modules, variables and tensors that it holds itself, by their names."""
        self._announce_use()
        return members_of(self)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, part) for name, part in self._members() if isinstance(part, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        """Itself, with the name "", and all below it. A shared one comes once, or by every name."""
        self._announce_use()
        return iter([(path, module) for path, module, _ in walk(self, remove_duplicate)])

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def _slots(self) -> dict[str, Slot]:
        """Every parameter and buffer, by every name that it has."""
        self._announce_use()
        slots: dict[str, Slot] = {}
        for path, module, members in walk(self, remove_duplicate=False):
            for name, part in members:
                if isinstance(part, Parameter):
                    whole = f"{path}.{name}" if path else name
                    slot = Slot(part, name in type(module).transposed)
                    if slots.setdefault(whole, slot).parameter is not part:
                        raise ValueError(f"two parameters have the name {whole!r}; rename a key")
        return slots

    def _named(self, buffers: bool) -> Iterator[tuple[str, Parameter]]:
        names: dict[Parameter, str] = {}
        for name, (parameter, _) in self._slots().items():
            if isinstance(parameter, Buffer) == buffers:
                names.setdefault(parameter, name)
        return ((name, parameter) for parameter, name in names.items())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, by its first name."""
        return self._named(buffers=False)

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Parameter]]:
        return self._named(buffers=True)

    def buffers(self) -> Iterator[Parameter]:
        return (buffer for _, buffer in self.named_buffers())

    def trainable_parameters(self) -> dict[str, Parameter]:
        """Those that are not frozen."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def num_parameters(self, only_trainable: bool = False) -> int:
        return sum(p.size for p in self.parameters() if p.requires_grad or not only_trainable)

    def get_submodule(self, name: str) -> "Module":
        if (found := dict(self.named_modules(remove_duplicate=False)).get(name)) is None:
            raise AttributeError(f"{type(self).__name__} has no submodule {name!r}")
        return found

    def set_submodule(self, name: str, module: "Module") -> None:
        """Put `module` in the place of the submodule `name`, such as "layers.0.mlp"."""
        if not isinstance(module, Module):
            raise TypeError(f"set_submodule: needs a Module, got {type(module).__name__}")
        self.get_submodule(name)
        self._set(name, module)

    def _set(self, path: str, new: object) -> None:
        for name, part in self._members():
            if name == path:
                return self._replace(lambda found, old: new if found == path else old)
            if isinstance(part, Module) and path.startswith(f"{name}."):
                return part._set(path.removeprefix(f"{name}."), new)
        raise AttributeError(f"{type(self).__name__} has no {path!r}")

    def _replace(self, change: Callable[[str, Any], object]) -> None:
        for name, value in list(vars(self).items()):
            super().__setattr__(name, with_members(change, name, value))

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on each module, children first."""
        for child in list(self.children()):
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Turn dropout on, here and below. A submodule that overrides this has it called."""
        with rules.errors_of("train"):
            mode = rules.as_flag(mode, "mode")
        if self.training != mode:
            self.training = mode
        with Scope(_switching, lambda outer: (*outer, id(self))):
            for child in list(self.children()):
                if id(child) not in _switching.get():  # It may hold its parent.
                    child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set it for every parameter that can be trained: not for integers or quantized ones."""
        for parameter in self.parameters():
            if parameter.dtype.is_float and not parameter.is_quantized:
                parameter.requires_grad = requires_grad
        return self

    def freeze(self) -> Self:
        return self.requires_grad_(False)

    def unfreeze(self) -> Self:
        return self.requires_grad_(True)

    def to(self, device: str | DTypeLike | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move every tensor to `device`, and convert the floats to `dtype`. Either may stand alone.

        The parameters stay the same objects, so an optimizer and a captured step follow.
        """
        place = destination(device, dtype)
        for path, _, members in walk(self, remove_duplicate=True):
            for name, x in members:
                if isinstance(x, tp.Tensor | tp.Variable) and not isinstance(x, Parameter):
                    require_fit(f"{path}.{name}" if path else name, x, place[1])
        move_parameters(dict((*self.named_parameters(), *self.named_buffers())), *place)
        for module in self.modules():
            module._move_own(*place)
        return self

    def _move_own(self, device: str | None, dtype: tp.DType | None) -> None:
        """Its plain tensors and variables."""
        members = members_of(self)
        if plain := {name for name, x in members if not isinstance(x, Module | Parameter)}:
            self._replace(lambda name, x: moved_plain(x, device, dtype) if name in plain else x)

    def state_dict(self) -> dict[str, tp.Tensor]:
        """Every parameter and buffer, by each of its names. No later update changes these."""
        return state_of(self._slots())

    def load_state_dict(
        self, state_dict: Mapping[str, TensorLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Take our tensors, NumPy's or PyTorch's, each into its parameter's dtype and device.

        Nothing changes unless all fit. Without `strict`, names may be missing or unknown, and the
        result lists them. One name of a tied parameter is enough.
        """
        return load_slots(type(self).__name__, self._slots(), state_dict, strict)

    def extra_repr(self) -> str:
        """What `print` shows between its brackets."""
        return ""

    def __repr__(self) -> str:
        return self._text(())

    def _text(self, above: tuple[int, ...]) -> str:
        if id(self) in above:
            return "..."
        texts = [(name, child._text((*above, id(self)))) for name, child in self.named_children()]
        lines = [self.extra_repr()] if self.extra_repr() else []
        for (_, text), alike in groupby(texts, lambda pair: (_list_of(pair[0]), pair[1])):
            first, *others = (name for name, _ in alike)
            last = others[-1].rpartition(".")[2] if others else ""
            repeats = f"-{last}): {len(others) + 1} x" if others else "):"
            lines += f"({first}{repeats} {text}".split("\n")
        inside = "".join(f"\n  {line}" for line in lines) + "\n" if texts else "".join(lines)
        return f"{type(self).__name__}({inside})"


@contextmanager
def in_mode(module: Module, *, training: bool) -> Iterator[None]:
    """`train` or `eval` for a while. Then each submodule has its own mode again."""
    others = [part for part in module.modules() if part.training != training]
    try:
        for part in others:
            part.training = training
        yield
    finally:
        for part in others:
            part.training = not training


def _list_of(name: str) -> str:
    """Entries of one list have this in common."""
    stem, _, place = name.rpartition(".")
    return f"{stem}." if place.isdigit() else name


add_hints(
    Module,
    {
        "register_buffer": "set an attribute to nn.Buffer(x), or to x if it is not to be saved",
        "register_parameter add_module": "set it as an attribute",
        "zero_grad": "nn.value_and_grad gives new gradients on each call",
        "cuda cpu half bfloat16 double": "use .to(device) or .to(dtype)",
    },
)

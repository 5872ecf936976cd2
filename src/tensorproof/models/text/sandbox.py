"""Jinja as transformers sets it up for chat templates, with limits: a template is foreign code."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextvars import ContextVar, copy_context
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes, pass_context, sandbox
from jinja2.parser import Parser
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tensorproof.models.text import template_costs as costs
from tensorproof.models.text.template_meter import READ_IN_A_STEP, Meter

MOST_TEMPLATE_CHARACTERS = 2**17
MOST_STEPS = 10**6
# Published templates look through the later messages for each message.
STEPS_FOR_A_MESSAGE = 10_000
NODES_IN_A_STEP = 8
# The variable that is written on each side of a {% generation %} block.
BLOCK_EDGE = "generation_block_edge"

_meter: ContextVar[Meter] = ContextVar("meter")
_FALSE = nodes.Const(False)


class _GenerationBlocks(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        first, last = (nodes.Output([nodes.Name(BLOCK_EDGE, "load")]) for _ in range(2))
        return nodes.Scope([first, *body, last]).set_lineno(line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:
        return encoder.encode(value)
    meter = _meter.get()
    return meter.joined(meter.each(encoder.iterencode(value)))


def _read(value: object) -> object:
    _meter.get().read(value)
    return value


def _searched(items: object) -> object:
    return items if isinstance(items, Mapping) else _read(_meter.get().drained(items))


def _unpacked(items: object) -> object:
    meter = _meter.get()
    meter.listed(items := meter.drained(items))
    return items


def _text(value: object) -> str:
    return value if isinstance(value, str) else _meter.get().made(str(_read(value)))


def _stepped(steps: int) -> bool:
    _meter.get().spend(steps)
    return True


# Filters for what Jinja has no hook for. No template can spell their names.
_HOOKS: dict[str, Callable[[Any], object]] = {
    "<read>": _read,
    "<searched>": _searched,
    "<unpacked>": _unpacked,
    "<stepped>": _stepped,
    "<sliced>": lambda value: _meter.get().made(value, READ_IN_A_STEP),
    "<joined>": lambda values: _meter.get().joined(map(_text, values)),
}


def _hooked(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Puts the hooks into a template's tree."""

    def generic_visit(self, node: Any, *args: object, **kwargs: object) -> Any:
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            # Only these can run a part of the template twice. All branches are paid for.
            step = self._step(node)
            super().generic_visit(node)
            node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
            if isinstance(node, nodes.For) and node.test:
                node.test = nodes.And(self._step(node.test), node.test, lineno=node.lineno)
            if isinstance(node, nodes.For) and node.recursive:  # for a call with no items
                node.else_.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
            return node
        super().generic_visit(node)
        if isinstance(node, nodes.Concat):
            return _hooked("<joined>", nodes.Tuple(node.nodes, "load", lineno=node.lineno))
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _hooked("<sliced>", node)
        if isinstance(node, nodes.Pair) and not isinstance(node.key, nodes.Const):
            node.key = _hooked("<read>", node.key)
        elif isinstance(node, nodes.Compare):
            self._meter_comparison(node)
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test):
            node.dyn_args = node.dyn_args and _hooked("<unpacked>", node.dyn_args)
            node.dyn_kwargs = node.dyn_kwargs and _hooked("<unpacked>", node.dyn_kwargs)
        elif isinstance(node, nodes.EvalContextModifier) and node.options[0].value != _FALSE:
            raise TemplateError("it turns on autoescape, which is for HTML")
        return node

    def _step(self, node: nodes.Node) -> nodes.Expr:
        constants = sum(len(repr(constant.value)) for constant in node.find_all(nodes.Const))
        count = sum(1 for _ in node.find_all(nodes.Node)) + constants // READ_IN_A_STEP
        return _hooked("<stepped>", nodes.Const(1 + count // NODES_IN_A_STEP, lineno=node.lineno))

    def _meter_comparison(self, node: nodes.Compare) -> None:
        """Comparing costs no more than reading either side, so a constant bounds it."""
        lefts: list[nodes.Compare | nodes.Operand] = [node, *node.ops]
        for left, right in zip(lefts, node.ops, strict=False):
            is_search = right.op in ("in", "notin")
            if not isinstance(left.expr, nodes.Const) and (is_search or not _is_small(right.expr)):
                left.expr = _hooked("<read>", left.expr)
            if is_search:
                right.expr = _hooked("<searched>", right.expr)


def _is_small(node: nodes.Expr) -> bool:
    return isinstance(node, nodes.Const) or (isinstance(node, nodes.List) and not node.items)


def _metered(function: Any, price: costs.Price | None, is_shallow: bool = False) -> Any:
    """A filter or a test that is paid for."""

    @pass_context
    def metered(context: Context, value: object, /, *args: object, **kwargs: object) -> object:
        meter = _meter.get()
        # Draining also keeps lazy filters from being chained deeper than the stack.
        subject = meter.drained(value)
        if not is_shallow:
            meter.read(subject)
        if args or kwargs:
            args, kwargs = _read_arguments(meter, args, kwargs)
        if price:
            price(meter, subject, *args, **kwargs)
        result = context.call(
            function, value if subject is value else iter(subject), *args, **kwargs
        )
        meter.spend(2)
        return meter.each(result) if isinstance(result, Iterator) else meter.made(result)

    return metered


def _read_arguments(
    meter: Meter, args: Iterable[object], kwargs: Mapping[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    return (
        tuple(_read(meter.drained(value)) for value in args),
        {name: _read(meter.drained(value)) for name, value in kwargs.items()},
    )


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Renders one template, and stops it if it runs away."""

    intercepted_binops = frozenset(sandbox.SandboxedEnvironment.default_binop_table)

    def __init__(self, text: str) -> None:
        if len(text) > MOST_TEMPLATE_CHARACTERS:
            raise TemplateError(f"it is longer than {MOST_TEMPLATE_CHARACTERS:,} characters")
        # No meter runs while compiling, so nothing may be folded into a constant. Neither is what
        # `finalize` is given, if that takes the context.
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationBlocks, ext.loopcontrols],
            optimized=False,
            finalize=pass_context(lambda _, value: _text(value)),
        )
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self.filters["tojson"] = _to_json
        for name in self.filters.keys() - costs.FREE_FILTERS:
            is_shallow = name in costs.SHALLOW_FILTERS
            self.filters[name] = _metered(self.filters[name], costs.FILTERS.get(name), is_shallow)
        for name in self.tests.keys() - costs.FREE_TESTS:
            self.tests[name] = _metered(self.tests[name], costs.TESTS.get(name))
        self.filters |= _HOOKS

        tree = _Metering().visit(self.parse(text))
        tree.set_environment(self)
        self.names = {node.name for node in tree.find_all(nodes.Name)}
        self._template: Template = self.from_string(tree)

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja ends a macro, a block or a `set` with this."""
        return _meter.get().joined(pieces)

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        """Bytes would be a second kind of text to meter, and some codecs take quadratic time."""
        return attr not in ("encode", "to_bytes") and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: object, argument: object) -> object:
        if type(argument) is not int:
            _meter.get().read(argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: object, **kwargs: object) -> object:
        meter = _meter.get()
        meter.spend(3)
        # The variables of the loops and blocks around the call, which only Jinja's own code wants.
        scopes = {
            name: kwargs.pop(name) for name in ("_loop_vars", "_block_vars") if name in kwargs
        }
        if isinstance(function, Namespace):
            raise TemplateError("it calls a namespace")
        if not isinstance(function, Macro | LoopContext | BlockReference):
            # The sandbox has wrapped `str.format`.
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            if isinstance(owner, str | list | tuple | range | Set):
                meter.read(owner)
            if function is Namespace or function is dict:  # They only keep what is named.
                args, _ = _read_arguments(meter, args, {})
            else:
                args, kwargs = _read_arguments(meter, args, kwargs)
            # The caller may have put a clock of its own in place of ours.
            is_clock = function is context.parent["strftime_now"]
            name = "strftime_now" if is_clock else getattr(function, "__name__", "")
            if price := costs.CALLS.get(name):
                price(meter, owner, *args, **kwargs)
        return meter.made(super().call(context, function, *args, **kwargs, **scopes))

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        meter = _meter.get()
        if operator == "-":
            left, right = meter.drained(left), meter.drained(right)
        costs.pay_for_operator(meter, operator, left, right)
        return meter.made(self.binop_table[operator](left, right))

    def render(self, variables: dict[str, Any]) -> str:
        def metered() -> str:
            _meter.set(Meter(MOST_STEPS + STEPS_FOR_A_MESSAGE * len(variables.get("messages", ()))))
            return self.concat(self._template.generate(variables))

        return copy_context().run(metered)

"""Jinja as transformers sets it up for chat templates, with limits: a template is foreign code."""

import json
from collections.abc import Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes, pass_context, sandbox
from jinja2.parser import Parser
from jinja2.runtime import Context

from tensorproof.models.text import MOST_CHARACTERS

MOST_STEPS = 10**6
# The variable that is written on each side of a {% generation %} block.
BLOCK_EDGE = "generation_block_edge"


class _GenerationBlocks(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        first, last = (nodes.Output([nodes.Name(BLOCK_EDGE, "load")]) for _ in range(2))
        return nodes.Scope([first, *body, last]).set_lineno(line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _check_size(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise TemplateError(f"it makes more than {MOST_CHARACTERS:,} characters")


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Renders one template, and stops it if it runs away."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, text: str) -> None:
        extensions = [_GenerationBlocks, ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        self.filters["tojson"] = _to_json
        # A filter that takes the context is never folded into a constant.
        self.filters["metered"] = pass_context(lambda _, value: self._metered(value))
        self._steps = 0

        tree = self.parse(text)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = nodes.Filter(assignment.node, "metered", [], [], None, None)
        for loop in list(tree.find_all(nodes.For)):
            step = nodes.Filter(nodes.Const(0), "metered", [], [], None, None)
            loop.body.insert(0, nodes.ExprStmt(step).set_lineno(loop.lineno))
        tree.set_environment(self)
        self._template: Template = self.from_string(tree)

    def _metered(self, value: Any) -> Any:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise TemplateError(f"it takes more than {MOST_STEPS:,} steps")
        if isinstance(value, str | list):
            _check_size(len(value))
        return value

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._metered(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times)
        if operator == "**":
            float(left) ** right  # overflows at once, where integers would grow for hours
        return super().call_binop(context, operator, left, right)

    def render(self, variables: dict[str, Any]) -> str:
        self._steps, size, pieces = 0, 0, []
        for piece in self._template.generate(variables):
            _check_size(size := size + len(piece))
            pieces.append(piece)
        return "".join(pieces)

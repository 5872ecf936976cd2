"""Python text that gives a function again, for a script that runs on its own."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch


class Source(NamedTuple):
    """Statements, after which `expression` is the function."""

    statements: tuple[str, ...]
    expression: str


class _Unwritable(Exception):
    pass


def source_of(function: Callable[..., object]) -> Source | None:
    """An import where there is one, so that the script sees a mended kernel. Else its text."""
    writer = _Writer()
    try:
        expression = writer.expression(function)
    except _Unwritable:
        return None
    return Source(tuple(writer.statements), expression)


def literal(value: object) -> str | None:
    """Of a number, a string, a dtype and the like."""
    try:
        return _Writer().constant(value)
    except _Unwritable:
        return None


def clash(first: Source, second: Source) -> bool:
    """Whether the two give one name to different things."""

    def names(source: Source) -> dict[str, str]:
        trees = ((ast.parse(text).body[0], text) for text in source.statements)
        return {name: text for tree, text in trees for name in _bound(tree)}

    known = names(first)
    return any(known.get(name, text) != text for name, text in names(second).items())


def _bound(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.Assign):
        yield from map(ast.unparse, statement.targets)


class _Writer:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self._named: dict[str, object] = {}

    def constant(self, value: object) -> str:
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if type(value) is float and value - value != 0:
            return f"float({str(value)!r})"
        if value is None or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if isinstance(value, tuple | list) and type(value) in (tuple, list, torch.Size):
            items = "".join(f"{self.constant(item)}, " for item in value)
            return f"[{items[:-2]}]" if isinstance(value, list) else f"({items.rstrip()})"
        if type(value) is dict:
            pairs = (f"{self.constant(k)}: {self.constant(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        raise _Unwritable

    def expression(self, value: object) -> str:
        if isinstance(value, ModuleType):
            return self._imported(value)
        if not callable(value) and not hasattr(value, "fn"):
            return self.constant(value)
        name = getattr(value, "__name__", None) or getattr(_inner(value), "__name__", "")
        owner = getattr(value, "__self__", None)
        if isinstance(owner, type):  # as in Function.apply
            return f"{self.expression(owner)}.{name}"
        homes = (getattr(_inner(value), "__module__", ""), "torch", "torch.nn.functional")
        for module in (sys.modules.get(home or "") for home in homes):
            if module and module.__name__ != "__main__" and getattr(module, name, None) is value:
                return f"{self._imported(module)}.{name}"
        return self._written_out(value)

    def _add(self, statement: str) -> None:
        if statement not in self.statements:
            self.statements.append(statement)

    def _imported(self, module: ModuleType) -> str:
        name, file = module.__name__, getattr(module, "__file__", None)
        if file is not None:
            path = Path(file).resolve()
            parts = (path.parent if path.stem == "__init__" else path.with_suffix("")).parts
            depth = name.count(".") + 1
            if path.suffix == ".py" and list(parts[-depth:]) != name.split("."):
                raise _Unwritable
            root = Path(*parts[:-depth])
            if not any(root.is_relative_to(prefix) for prefix in (sys.prefix, sys.base_prefix)):
                self._add(f"sys.path.insert(0, {str(root)!r})")
        self._add(f"import {name}")
        return name

    def _written_out(self, value: object) -> str:
        inner = _inner(value)
        if not isinstance(inner, FunctionType | type):
            raise _Unwritable
        tree = _definition(inner)
        if isinstance(tree, ast.Lambda):
            self._define_what_it_reads(tree, inner)
            return ast.unparse(tree)
        if inner is not value and not tree.decorator_list:
            raise _Unwritable  # It was wrapped by a call, which its text does not show.
        if self._is_new(tree.name, value):
            self._define_what_it_reads(tree, inner)
            self._add(ast.unparse(tree))
        return tree.name

    def _is_new(self, name: str, value: object) -> bool:
        is_new = name not in self._named
        if self._named.setdefault(name, value) is not value:
            raise _Unwritable
        return is_new

    def _define_what_it_reads(self, tree: ast.AST, owner: FunctionType | type) -> None:
        functions = [owner] if isinstance(owner, FunctionType) else list(vars(owner).values())
        scope: dict[str, object] = {}
        for function in (getattr(item, "__func__", item) for item in functions):
            if isinstance(function, FunctionType):
                scope |= function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        local = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        local |= {node.id for node in names if not isinstance(node.ctx, ast.Load)}
        for name in dict.fromkeys(node.id for node in names):
            if name in scope and name not in local and self._named.get(name) is not scope[name]:
                expression = self.expression(scope[name])
                if expression != name and self._is_new(name, scope[name]):
                    self._add(f"{name} = {expression}")


def _inner(value: object) -> object:
    """The function under decorators, Triton's included."""
    while not isinstance(value, type) and not isinstance(value, torch.nn.Module):
        wrapped = getattr(value, "__wrapped__", None) or getattr(value, "fn", None)
        if wrapped is None:
            break
        value = wrapped
    return value


def _definition(value: FunctionType | type) -> ast.FunctionDef | ast.ClassDef | ast.Lambda:
    try:
        if isinstance(value, type) or value.__name__ != "<lambda>":
            tree = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
            if isinstance(tree, ast.FunctionDef | ast.ClassDef):
                return tree
            raise _Unwritable
        file = ast.parse("".join(inspect.findsource(value)[0]))
    except (OSError, TypeError, SyntaxError):
        raise _Unwritable from None
    # A line may hold several. This one is the smallest that holds all of its instructions.
    starts = [(p[0], p[2]) for p in value.__code__.co_positions() if p[0] and p[2]]
    holding = [
        node
        for node in ast.walk(file)
        if isinstance(node, ast.Lambda)
        and node.lineno == value.__code__.co_firstlineno
        and all(
            (node.lineno, node.col_offset)
            <= start
            <= (node.end_lineno or 0, node.end_col_offset or 0)
            for start in starts
        )
    ]
    if not holding or not starts:
        raise _Unwritable
    return holding[-1]

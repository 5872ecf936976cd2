"""A kernel's Python, rewritten to mean what it means to Triton's compiler.

Triton's own rewriting leaves `a and b` on blocks as `b`, and adds its names to the kernel's module.
"""

import ast
import inspect
from types import FunctionType, ModuleType

_LANGUAGE = "_triton_language"


def rewritten(function: FunctionType, language: ModuleType) -> FunctionType:
    """`language` has the functions that the new text calls."""
    lines, first_line = inspect.getsourcelines(function)
    source = "".join(lines)
    # Not dedent, which a string or a comment at the margin would defeat.
    is_nested = source[0].isspace()
    tree = ast.parse("if 1:\n" * is_nested + source)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    ast.increment_lineno(definition, first_line - 1 - is_nested)
    definition.decorator_list, definition.returns = [], None
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in (node for node in ast.walk(arguments) if isinstance(node, ast.arg)):
        argument.annotation = None
    closure = inspect.getclosurevars(function).nonlocals
    maker = ast.parse(f"def make({', '.join([_LANGUAGE, *closure])}): return {definition.name}")
    outer = next(node for node in maker.body if isinstance(node, ast.FunctionDef))
    outer.body.insert(0, _Rewriter().visit(definition))
    code = compile(ast.fix_missing_locations(maker), function.__code__.co_filename, "exec")
    names: dict[str, FunctionType] = {}
    exec(code, function.__globals__, names)
    result: FunctionType = names["make"](language, *closure.values())
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return result


def _through(name: str, *operands: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_LANGUAGE, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(operands), []), operands[0])


def _deferred(value: ast.expr) -> ast.expr:
    return ast.copy_location(
        ast.Lambda(ast.arguments([], [], None, [], [], None, []), value), value
    )


class _Rewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _through("callee", node.func)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        is_unpacked = isinstance(node.targets[0], ast.Tuple)
        node.value = _through("unpacked" if is_unpacked else "assigned", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        node.left = _through("plain", node.left)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = "both" if isinstance(node.op, ast.And) else "either"
        return _through(name, *map(_deferred, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _through("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        links = [
            ast.copy_location(ast.Compare(_through("plain", left), [op], [right]), node)
            for left, op, right in zip(
                [node.left, *node.comparators], node.ops, node.comparators, strict=False
            )
        ]
        return _through("both", *map(_deferred, links)) if links[1:] else links[0]

    def _branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _through("truth", node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        return self._branch(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self._branch(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        return self._branch(node)

"""A user's Python file, run with other values for some of its module-level names."""

import ast
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType

Settings = Mapping[str, object]
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class SourceFile:
    """Reading it runs nothing, and needs no torch."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        # From bytes, Python itself deals with a BOM, CRLF and a declared encoding.
        self._tree = ast.parse(self.path.read_bytes(), str(self.path))
        self.names = {name for statement in self._tree.body for name in _bound(statement)}

    def imports(self, package: str) -> bool:
        """Whether it does, or a neighbour that it imports."""
        return any(package in _imported(tree) for tree in self._with_neighbours())

    def reads(self, *attributes: str) -> bool:
        """Whether it reads one of those of any object, or a neighbour that it imports does."""
        nodes = (node for tree in self._with_neighbours() for node in ast.walk(tree))
        return any(isinstance(node, ast.Attribute) and node.attr in attributes for node in nodes)

    def _with_neighbours(self) -> list[ast.Module]:
        trees, seen, folder = [self._tree], {self.path}, self.path.parent
        for tree in trees:
            for name in _imported(tree):
                for path in {folder / f"{name}.py", *(folder / name).glob("**/*.py")} - seen:
                    seen.add(path)
                    with suppress(OSError, SyntaxError, ValueError):
                        trees.append(ast.parse(path.read_bytes()))
        return trees

    def literal_names(self) -> list[str]:
        """Those whose last assignment reads no other name, as `n = 2048 * 2` does not."""
        is_literal: dict[str, bool] = {}
        for statement in self._tree.body:
            is_plain = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
            reads = not is_plain or any(_read(statement.value))  # type: ignore[attr-defined]
            is_literal |= dict.fromkeys(_bound(statement), not reads)
        return [name for name, literal in is_literal.items() if literal]

    def run(self, settings: Settings) -> ModuleType:
        """Import it. A name in `settings` takes that value wherever the file assigns it."""
        self._prefer_neighbours()
        package = self._package()
        name = f"{package}.{self.path.stem}" if package else self._free_name()
        module = sys.modules[name] = self._module(name, package)
        self._execute(self._tree.body, module, settings)
        return module

    def run_for(self, names: Iterable[str], settings: Settings) -> ModuleType:
        """Run only what those names need, which leaves out the compiling of a kernel."""
        return self._run_part(self._needed_for(names), settings)

    def import_for(self, names: Iterable[str]) -> None:
        """Import what those names need, which is then not run again."""
        needed = self._needed_for(names)
        imports = [
            n for n, part in enumerate(needed) if isinstance(part, ast.Import | ast.ImportFrom)
        ]
        self._run_part(needed[: max(imports, default=-1) + 1], {})

    def _needed_for(self, names: Iterable[str]) -> list[ast.stmt]:
        body, needed = self._tree.body, set(names)
        kept = {place for place, statement in enumerate(body) if _prepares_imports(statement)}
        while True:
            needed.update(name for place in kept for name in _read(body[place]))
            more = {place for place, s in enumerate(body) if needed.intersection(_bound(s))}
            if more <= kept:
                return [body[place] for place in sorted(kept)]
            kept |= more

    def _run_part(self, statements: list[ast.stmt], settings: Settings) -> ModuleType:
        self._prefer_neighbours()
        # A dataclass looks its module up by name.
        module = sys.modules["_partly_run"] = self._module("_partly_run", self._package())
        self._execute(statements, module, settings)
        return module

    def _module(self, name: str, package: str) -> ModuleType:
        module = ModuleType(name)
        module.__file__, module.__package__ = str(self.path), package or None
        return module

    def _execute(self, body: list[ast.stmt], module: ModuleType, settings: Settings) -> None:
        statements = []
        for statement in body:
            statements.append(statement)
            for name in settings.keys() & set(_bound(statement)):
                statements += ast.parse(f"{name} = __settings__[{name!r}]").body
        vars(module)["__settings__"] = settings
        code = compile(ast.Module(statements, []), self.path, "exec", dont_inherit=True)
        exec(code, vars(module))

    def _package(self) -> str:
        """The package that it needs for a relative import, whose parent goes on the path."""
        nodes = ast.walk(self._tree)
        if not any(isinstance(node, ast.ImportFrom) and node.level for node in nodes):
            return ""
        root = self.path.parent.parent
        while (root / "__init__.py").exists() and root != root.parent:
            root = root.parent
        _put_first(root)
        return ".".join(self.path.parent.relative_to(root).parts)

    def _free_name(self) -> str:
        """Its own where it can, so that a neighbour's import of it does not run it again."""
        stem = self.path.stem
        if stem.isidentifier() and stem not in sys.modules:
            found = importlib.util.find_spec(stem)
            if found is None or found.origin == str(self.path):
                return stem
        return next(n for i in itertools.count() if (n := f"_file_{i}") not in sys.modules)

    def _prefer_neighbours(self) -> None:
        """Another file's folder may hold modules with the names of this one's neighbours."""
        folder = self.path.parent
        _put_first(folder)
        _FOLDERS.add(folder)
        if not (others := tuple(f"{other}{os.sep}" for other in _FOLDERS - {folder})):
            return
        for name, module in list(sys.modules.items()):
            top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
            if (
                isinstance(file, str)
                and file.startswith(others)
                and file.startswith(tuple(other + top for other in others))
                and any((folder / place).exists() for place in (top, f"{top}.py"))
            ):
                del sys.modules[name]


# Like sys.path, which they were put on, these last as long as the process.
_FOLDERS: set[Path] = set()


def _put_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names if alias.name != "*")


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _read(node: ast.AST) -> Iterator[str]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return (name.id for name in names if isinstance(name.ctx, ast.Load))


def _prepares_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__" or statement.names[0].name == "*"
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("sys.path.")

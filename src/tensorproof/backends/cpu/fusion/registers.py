"""Instructions for a run of cheap ops, whose values stay in registers from one to the next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from tensorproof.backends.cpu.fusion.blocks import LONG_ROW
from tensorproof.backends.cpu.fusion.members import is_copy, span_of
from tensorproof.backends.cpu.fusion.places import Instruction, Operand, Place, Stage
from tensorproof.backends.cpu.fusion.values import Values
from tensorproof.kernels import dtypes
from tensorproof.kernels.capturing.groups import Input, Node, Source
from tensorproof.kernels.dtypes import DType

_FLOATS = (dtypes.float32, dtypes.float64)
_UNARY = ("negative", "abs", "relu", "sqrt", "rsqrt")
# Each binary op, and its instruction for a tile that holds the second operand.
_SWAPPED = {
    "add": "add",
    "multiply": "multiply",
    "subtract": "subtract_swapped",
    "divide": "divide_swapped",
    "maximum": "maximum_swapped",
    "minimum": "minimum_swapped",
    "equal": "equal",
    "not_equal": "not_equal",
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_ORDERS = ("less", "less_equal", "greater", "greater_equal")
_LOADING = ("add", "subtract", "multiply")
_LOGIC = ("bitwise_and", "bitwise_or", "bitwise_xor", "logical_not")
_COSTS = {"divide": 1, "divide_swapped": 1, "sqrt": 1, "rsqrt": 2}
_INSTRUCTION_COST = 0.2
_TILE_BYTES = 1024
# Short rows of whole small tiles are read where they lie.
_SMALL_TILE = 64


def _op_of(node: Node) -> str:
    return "copy" if is_copy(node.plan) else str(span_of(node.plan)["op"])


def register_dtype(node: Node, present: DType | None) -> DType | None:
    """The float in whose registers a node can run. Logic on bools joins the `present` run."""
    if node.takes_rows:
        return None
    op, dtype = _op_of(node), node.plan.call.dtype
    if dtype is dtypes.bool_:
        out = node.plan.output.dtype
        return present if op in _LOGIC else out if op == "cast" and out in _FLOATS else None
    is_cheap = op in _SWAPPED or op in _UNARY or op in ("copy", "clip", "where")
    return dtype if is_cheap and dtype in _FLOATS else None


def _comparisons_of_choices(
    run: Sequence[Node], readers: Mapping[Source, Sequence[Node]], stored: Sequence[Node]
) -> dict[Node, Node]:
    """For a `where`, the comparison that only it reads, which its own instruction can make."""
    waiting: set[Source] = set()
    found = {}
    for node in run:
        op, condition = _op_of(node), node.sources[0]
        if node.target is not None:  # It may replace what they compare.
            waiting.clear()
        elif op in _ORDERS and node not in stored and len(readers.get(node, ())) == 1:
            waiting.add(node)
        elif op == "where" and condition in waiting and isinstance(condition, Node):
            found[node] = condition
    return found


class Assembler:
    """`readers` has each value's, and `stored` the nodes that leave the group."""

    def __init__(
        self,
        run: Sequence[Node],
        values: Values,
        readers: Mapping[Source, Sequence[Node]],
        stored: Sequence[Node],
    ) -> None:
        self._values, self._is_per_row = values, run[0].is_per_row
        width = values.blocks.block_width
        self._by_rows = width >= LONG_ROW or width % _SMALL_TILE == 0
        self._instructions: list[Instruction] = []
        self._held: Source | None = None
        self._spilt: dict[Source, Operand] = {}
        self._free: list[Operand] = []
        self._comparisons = _comparisons_of_choices(run, readers, stored)
        inside = set(run)
        run = [node for node in run if node not in self._comparisons.values()]
        uses = Counter(source for node in run for source in self._sources_of(node))
        for node, following in zip_longest(run, run[1:]):
            self._compute(node)
            self._held = node
            for source in self._sources_of(node):
                uses[source] -= 1
                if not uses[source] and source in self._spilt:
                    self._free.append(self._spilt.pop(source))
            is_bool = node.plan.output.dtype is dtypes.bool_
            is_buffered = not inside.issuperset(readers.get(node, ()))
            if is_buffered or node in stored:
                self._emit("store_bools" if is_bool else "store", values.home(node))
            is_needed = uses[node] and not self._is_passed_on(node, uses[node], following)
            if is_needed and (is_bool or not is_buffered):
                self._spill(node)

    def stage(self, dtype: DType) -> Stage:
        cost = sum(_COSTS.get(code, _INSTRUCTION_COST) for code, *_ in self._instructions)
        stage = Stage("registers", [], self._is_per_row, {"dtype": dtype}, cost)
        stage.instructions = self._instructions
        stage.goes_by_rows = not (
            self._is_per_row or all(map(self._values.is_flat, stage.all_operands()))
        )
        return stage

    def _sources_of(self, node: Node) -> tuple[Source, ...]:
        comparison = self._comparisons.get(node)
        return (*node.sources[1:], *comparison.sources) if comparison else node.sources

    def _is_passed_on(self, node: Node, uses: int, following: Node) -> bool:
        """Whether the next op alone reads it, and needs it only in the registers."""
        op, sources = _op_of(following), self._sources_of(following)
        if op == "clip" or following in self._comparisons:
            sources = sources[: 1 if op == "clip" else 2]
        return sources.count(node) == uses and (uses == 1 or op == "multiply")

    def _emit(self, code: str, *operands: Operand) -> None:
        self._instructions.append(Instruction(code, operands))

    def _spill(self, source: Source) -> None:
        tile = self._free.pop() if self._free else Operand(Place(None, nbytes=_TILE_BYTES), 0)
        self._spilt[source] = tile
        self._emit("store", tile)

    def _operand(self, source: Source) -> Operand:
        return self._spilt.get(source) or self._values.read(
            source, self._is_per_row, by_rows=self._by_rows, repeated=True
        )

    def _vectors(self, source: Source) -> Operand:
        """For an instruction that takes no repeated element."""
        if source in self._spilt:
            return self._spilt[source]
        dense = self._values.read(source, self._is_per_row, by_rows=self._by_rows)
        is_one_number = isinstance(source, Input) and not any(s for _, (s,) in source.loops)
        return Operand(dense.place, 0) if is_one_number else dense

    def _load(self, source: Source, is_bool: bool) -> None:
        if source is self._held:
            return
        if is_bool and source not in self._spilt:
            bools = self._values.read(source, self._is_per_row, by_rows=self._by_rows)
            self._emit("load_bools", bools)
        else:
            self._emit("load", self._operand(source))
        self._held = source

    def _as_masks(self, node: Node, sources: Sequence[Source]) -> None:
        """Bools that come from memory are widened before an instruction can take them."""
        for source in sources:
            if source not in self._spilt and source is not self._held:
                if (held := self._held) in node.sources and held not in self._spilt:
                    self._spill(held)
                self._load(source, is_bool=True)

    def _choose(self, comparison: Node, chosen: Source, other: Source) -> None:
        keeps = "keep_unless" if self._held is other else "keep_if"
        if self._held is other:
            chosen, other = other, chosen
        self._load(chosen, is_bool=False)
        op, (left, right) = _op_of(comparison), comparison.sources
        if self._operand(left).repeats:
            op, left, right = _SWAPPED[op], right, left
        self._emit(f"{keeps}_{op}", self._operand(right), self._vectors(left), self._vectors(other))

    def _binary(self, op: str, first: Source, second: Source) -> None:
        """On floats, of which neither is in the registers."""
        if op not in _LOADING:
            self._load(first, is_bool=False)
            self._emit(op, self._operand(second))
            return
        if self._operand(first).repeats:
            op, first, second = _SWAPPED[op], second, first
        self._emit(f"load_{op}", self._operand(second), self._vectors(first))

    def _compute(self, node: Node) -> None:
        op, sources = _op_of(node), node.sources
        on_bools = node.plan.call.dtype is dtypes.bool_
        first = sources[0]
        if comparison := self._comparisons.get(node):
            self._choose(comparison, *sources[1:])
        elif op == "where":
            self._as_masks(node, sources[:1])
            if self._held is sources[1] or self._held is sources[2]:
                keeps, other = ("keep_if", 2) if self._held is sources[1] else ("keep_unless", 1)
                self._emit(keeps, self._operand(first), self._operand(sources[other]))
            else:
                self._load(first, is_bool=True)
                self._emit("where", *map(self._operand, sources[1:]))
        elif op == "clip":
            self._load(first, is_bool=False)
            self._emit("maximum", self._operand(sources[1]))
            self._emit("minimum", self._operand(sources[2]))
        elif len(sources) == 1:
            self._load(first, on_bools)
            if op != "copy":
                self._emit("from_bools" if op == "cast" else op)
        elif op == "multiply" and first is sources[1]:
            self._load(first, is_bool=False)
            self._emit("square")
        elif not on_bools and self._held not in sources:
            self._binary(op, *sources)
        else:
            if on_bools:
                self._as_masks(node, sources)
                if first is sources[1] and first not in self._spilt:
                    self._spill(first)
            if self._held is sources[1] and self._held is not first:
                self._emit(_SWAPPED.get(op, op), self._operand(first))
            else:
                self._load(first, on_bools)
                self._emit(op, self._operand(sources[1]))

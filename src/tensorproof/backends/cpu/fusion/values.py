"""Finds or makes the place of each of a group's values, in the form that a stage can read."""

from tensorproof.backends.cpu.fusion.blocks import LONG_ROW, Blocks
from tensorproof.backends.cpu.fusion.places import Operand, Place, Stage
from tensorproof.backends.planning import Loops, split_innermost
from tensorproof.kernels.capturing.groups import Group, Input, Node, Source


class Values:
    def __init__(self, group: Group, blocks: Blocks, slots: dict[Node, int]) -> None:
        self._group, self.blocks, self._slots = group, blocks, slots
        self.stages: list[Stage] = []
        self.setups: list[Stage] = []
        """They fill the buffers that are the same for every block."""
        self._homes: dict[Node, Operand] = {}
        self._direct: dict[Input, Operand | None] = {}
        self._gathered: dict[Source, Operand] = {}

    def itemsize(self, source: Source) -> int:
        if isinstance(source, Input):
            return self._group.call.operands[source.operand].dtype.itemsize
        return source.plan.output.dtype.itemsize

    def buffer(self, itemsize: int, is_per_row: bool) -> Operand:
        width = 1 if is_per_row else self.blocks.block_width
        place = Place(None, nbytes=self.blocks.block_rows * width * itemsize)
        return Operand(place, itemsize, width * itemsize)

    def home(self, node: Node) -> Operand:
        """Where a node's result is stored. It is dense."""
        if node not in self._homes:
            size, blocks = self.itemsize(node), self.blocks
            if node not in self._slots:
                self._homes[node] = self.buffer(size, node.is_per_row)
            else:
                width, step = (1, 0) if node.is_per_row else (blocks.width, size)
                place = Place(self._slots[node], [(blocks.rows, (width * size,))], step)
                self._homes[node] = Operand(place, size, width * size)
        return self._homes[node]

    def is_flat(self, operand: Operand) -> bool:
        """Whether a stage of whole rows may take the block as one run."""
        return self.blocks.block_rows == 1 or operand.row_step == operand.step * self.blocks.width

    def read(
        self, source: Source, is_per_row: bool, *, by_rows: bool = False, repeated: bool = False
    ) -> Operand:
        """It is dense, unless the stage can go `by_rows`, or take a `repeated` element."""
        operand = self._in_place(source, is_per_row)
        if isinstance(source, Input) and self.blocks.block_width < LONG_ROW:
            by_rows = by_rows and not self._is_same_in_all_blocks(source)  # so it is gathered once
        if (
            operand
            and (repeated or not operand.repeats)
            and (is_per_row or by_rows or self.is_flat(operand))
        ):
            return operand
        if source not in self._gathered:
            self._gathered[source] = self._gather(source, is_per_row)
        return self._gathered[source]

    def _in_place(self, source: Source, is_per_row: bool) -> Operand | None:
        if isinstance(source, Node):
            home = self.home(source)
            is_spread = source.is_per_row and not is_per_row
            return home._replace(step=0, repeats=True) if is_spread else home
        if source not in self._direct:
            self._direct[source] = self._input_in_place(source)
        return self._direct[source]

    def _input_in_place(self, source: Input) -> Operand | None:
        layout, size = self.blocks.layout_of(source), self.itemsize(source)
        if layout is None:
            return None
        rows: Loops = [(length, (stride * size,)) for length, (stride,) in layout.rows]
        row_step = rows[-1][1][0] if rows else 0
        step = row_step if source.is_per_row else layout.step * size
        if step not in (0, size):
            return None
        return Operand(Place(source.operand, rows, layout.step * size), step, row_step, step == 0)

    def _gather(self, source: Source, is_per_row: bool) -> Operand:
        size, blocks, stages = self.itemsize(source), self.blocks, self.stages
        if isinstance(source, Node):
            whole = self.home(source)
            loops: Loops = [(blocks.block_rows, (1,)), (blocks.width, (0,))]
        else:
            whole, loops = Operand(Place(source.operand), size), list(source.loops)
            if self._is_same_in_all_blocks(source):
                stages = self.setups
        rows, width, (step,) = split_innermost(loops, 1)
        parameters = {"size": size, "rows": rows, "width": width, "step": step}
        parameters["is_whole"] = isinstance(source, Input)
        target = self.buffer(size, is_per_row)
        cost = 0 if stages is self.setups else (0.5 if step in (0, 1) else 2) + 8 / width
        stages.append(Stage("gather", [whole, target], is_per_row, parameters, cost))
        return target

    def _is_same_in_all_blocks(self, source: Input) -> bool:
        period, blocks = 1, self.blocks
        for length, (stride,) in source.loops:
            period *= length if stride or period > 1 else 1
        if source.is_per_row:
            return blocks.block_rows % period == 0
        return blocks.elements % period == 0 and blocks.width % period in (0, blocks.width)

"""From a group to the stages of its kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorproof.backends.cpu.fusion import members
from tensorproof.backends.cpu.fusion.blocks import LONG_ROW, blocks_of
from tensorproof.backends.cpu.fusion.parameters import FAR_BYTES, parameters_of
from tensorproof.backends.cpu.fusion.places import Entries, Stage, flattened
from tensorproof.backends.cpu.fusion.registers import Assembler, register_dtype
from tensorproof.backends.cpu.fusion.values import Values
from tensorproof.backends.cpu.program import Program
from tensorproof.kernels.capturing.groups import Fuser, Group, Node, Source
from tensorproof.kernels.dispatch import Decline, Kernel
from tensorproof.kernels.dtypes import DType
from tensorproof.kernels.plan import Plan

# Once a model's weights have passed through the caches, entering a fused kernel takes as long as
# these many elements take to be stored and read again, and entering an op's own takes the second.
_FUSED_ENTRY, _OP_ENTRY = 24576, 4096
# The fewest elements of a fold block, on any instruction set. Each leaves a total of 8 bytes.
_SMALLEST_FOLD_BLOCK = 256
# A row of this cost takes tens of microseconds, which threads should share if there are few rows.
_DEAR_ROW, _FEW_ROWS = 200_000, 8


class CpuFuser(Fuser):
    longest_row = members.LONGEST_ROW
    most_operands = 64

    def accepts(self, plan: Plan) -> bool:
        return members.can_be_fused(plan)

    def build(self, group: Group) -> Kernel | Decline:
        if not _pays(group):
            return Decline("its ops are quicker one by one")
        program, blocks = Program(group.call), blocks_of(group)
        operands = list(program.inputs)
        slots = {node: node.target for node in group.results if node.target is not None}
        for node in group.results:
            if node not in slots:
                slots[node] = len(operands)
                operands.append(program.buffer(node.plan.output))
        stages = _Stages(group, Values(group, blocks, slots))
        parameters = parameters_of(stages.values, len(program.inputs))
        if blocks.rows < _FEW_ROWS and parameters["cost"] * blocks.block_width > _DEAR_ROW:
            return Decline("its few rows would leave threads idle")
        program.step("fused", operands, total_bytes=stages.total_bytes, **flattened(parameters))
        return program.finish(*(operands[slots[node]] for node in group.results))


def _pays(group: Group) -> bool:
    if (len(group.nodes) - 1) * (group.rows * group.width + _OP_ENTRY) < _FUSED_ENTRY:
        return False
    # If every result is stored, all that it spares is to read them again.
    stored = sum(spec.nbytes for spec in group.call.outputs)
    return len(group.results) < len(group.nodes) or stored > 2 * FAR_BYTES


def _runs(nodes: Sequence[Node]) -> Iterator[tuple[list[Node], DType | None]]:
    """The nodes that can share registers, with their float, and each other node alone."""
    run: list[Node] = []
    present = None
    for node in nodes:
        is_alike = bool(run) and node.is_per_row == run[0].is_per_row
        dtype = register_dtype(node, present if is_alike else None)
        if run and not (is_alike and dtype and dtype is present):
            yield run, present
            run = []
        run.append(node)
        present = dtype
    yield run, present


class _Stages:
    def __init__(self, group: Group, values: Values) -> None:
        self.values, self.total_bytes = values, 0
        readers: dict[Source, list[Node]] = defaultdict(list)
        for node in group.nodes:
            for source in node.sources:
                readers[source].append(node)
        for run, dtype in _runs(group.nodes):
            node = run[0]
            if dtype:
                stages = [Assembler(run, values, readers, group.results).stage(dtype)]
            elif not node.takes_rows:
                stages = [self._span(node)]
            else:
                stages = [self._total(node)] if members.is_total(node.plan) else self._rows(node)
            values.stages += stages

    def _span(self, node: Node) -> Stage:
        values, span = self.values, members.span_of(node.plan)
        repeated = span["dtype"].is_float and len(node.sources) > 1 and span["op"] != "where"
        by_rows = values.blocks.block_width >= LONG_ROW
        operands = [
            values.read(source, node.is_per_row, by_rows=by_rows, repeated=repeated)
            for source in node.sources
        ]
        return Stage(
            "span",
            [*operands, values.home(node)],
            node.is_per_row,
            {"span": Entries([span]), "size": span["dtype"].itemsize},
            members.cost_of(node.plan),
            goes_by_rows=not (node.is_per_row or all(map(values.is_flat, operands))),
        )

    def _total(self, node: Node) -> Stage:
        values, (step,) = self.values, members.steps_of(node.plan)
        parameters = {name: step.parameters[name] for name in ("op", "dtype", "divisor", "length")}
        nbytes = 8 * -(-values.blocks.width // _SMALLEST_FOLD_BLOCK)
        parameters.update(offset=self.total_bytes, bytes=nbytes)
        parameters.update(block_width=values.blocks.block_width)
        self.total_bytes += nbytes
        operands = [values.read(node.sources[0], is_per_row=False), values.home(node)]
        return Stage("total", operands, False, parameters, members.cost_of(node.plan))

    def _rows(self, node: Node) -> list[Stage]:
        """The steps of the node's own program, each bound to the rows of one block."""
        values, blocks, steps = self.values, self.values.blocks, members.steps_of(node.plan)
        assert node.plan.kernel is not None
        program = node.plan.kernel.program
        slots = {
            i: values.read(source, False, by_rows=True) for i, source in enumerate(node.sources)
        }
        for slot, spec in program.buffers.items():
            is_result = slot in program.results
            slots[slot] = (
                values.home(node)
                if is_result
                else values.buffer(spec.dtype.itemsize, spec.size == blocks.rows)
            )
        stride = slots[0].row_step // slots[0].step
        counts = filter(None, (blocks.block_rows, blocks.rows % blocks.block_rows))
        loops = [[(count, (stride,))] for count in counts]
        return [
            Stage(
                "kernel",
                [slots[view.slot if view else 0] for view in operands],
                False,
                {
                    "rows": blocks.block_rows,
                    "kernels": Entries(
                        {**parameters, "kernel": kernel, members.ROW_KERNELS[kernel]: rows}
                        for rows in loops
                    ),
                },
                members.cost_of(node.plan) / len(steps),
            )
            for kernel, operands, parameters in steps
        ]

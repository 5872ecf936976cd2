"""A group's stages as `Fused` in fused.cpp reads them, with their buffers and memory traffic."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from tensorproof.backends import placement
from tensorproof.backends.cpu.caches import last_level_bytes
from tensorproof.backends.cpu.fusion.blocks import Blocks
from tensorproof.backends.cpu.fusion.places import Entries, Instruction, Operand, Place, Stage
from tensorproof.backends.cpu.fusion.values import Values

_CACHE_LINE = 64
# A group that touches less finds it in the nearer caches, and fetching only slows it.
FAR_BYTES = 4 << 20
# About what one core can read from memory in the time that a fetch takes, under load.
_LEAD_BYTES = 4096


def parameters_of(values: Values, first_result: int) -> dict[str, Any]:
    """The kernel's operands from `first_result` on are new memory."""
    blocks = values.blocks
    offsets, buffer_bytes = _pack(values.setups, values.stages)
    places = {place: i for i, place in enumerate(sorted(offsets, key=lambda p: not p.moves))}
    distances = {p: ahead for p in places if (ahead := _bytes_to_next_block(p, blocks))}
    touched = sum(place.step for place in distances) * blocks.rows * blocks.width
    if touched < FAR_BYTES:
        distances.clear()
    elif touched > last_level_bytes() / 2:
        for place in _stream_results(values.stages, first_result):
            distances.pop(place, None)

    def operands_of(operands: Sequence[Operand]) -> Entries:
        return Entries(
            {"place": places[place], "step": step, "row_step": row_step, "repeats": repeats}
            for place, step, row_step, repeats in operands
        )

    def entry(stage: Stage, fetched: tuple[int, int] = (0, 0)) -> dict[str, Any]:
        return stage.parameters | {
            "kind": stage.kind,
            "is_per_row": stage.is_per_row,
            "goes_by_rows": stage.goes_by_rows,
            "fetch_begin": fetched[0],
            "fetch_end": fetched[1],
            "operands": operands_of(stage.operands),
            "instructions": Entries(
                {"code": code, "operands": operands_of(operands), "offset": offset}
                for code, operands, offset in _with_fetches(stage, distances, fetched, blocks)
            ),
        }

    shares = _shares(values.stages, blocks.elements if distances else 0)
    _shorten(distances, values.stages, shares, blocks)
    costs = (s.cost / (blocks.block_width if s.is_per_row else 1) for s in values.stages)
    return blocks._asdict() | {
        "buffer_bytes": buffer_bytes,
        "moving": sum(place.moves for place in places),
        "cost": sum(costs) + sum(place.step > 0 for place in places) / 2,
        "places": Entries(
            {"operand": p.operand, "offset": offsets[p], "rows": p.rows, "step": p.step}
            for p in places
        ),
        "streams": Entries(
            {"place": places[p], "size": p.step, "ahead": ahead} for p, ahead in distances.items()
        ),
        "setups": Entries(map(entry, values.setups)),
        "stages": Entries(map(entry, values.stages, shares)),
    }


def _pack(setups: Sequence[Stage], stages: Sequence[Stage]) -> tuple[dict[Place, int], int]:
    """Every place, with its offset if it is a buffer, and the bytes of them all."""
    lives: dict[Place, placement.LiveRange] = {}
    for number, stage in enumerate((*setups, *stages)):
        last = len(setups) + len(stages) if number < len(setups) else number
        for place, *_ in stage.all_operands():
            live = lives.get(place)
            first, end = (live.first, max(live.last, last)) if live else (number, last)
            lives[place] = placement.LiveRange(first, end, place.nbytes)
    buffers = [(place, live) for place, live in lives.items() if place.operand is None]
    offsets, nbytes = placement.pack(buffers, _CACHE_LINE)
    return dict.fromkeys(lives, 0) | offsets, nbytes


def _stream_results(stages: Sequence[Stage], first_result: int) -> Iterator[Place]:
    """Results that the caches could not keep are written past them, unless a stage reads them."""
    uses = Counter(operand.place for stage in stages for operand in stage.all_operands())
    for stage in stages:
        for i, (code, operands, _) in enumerate(stage.instructions):
            if code == "store" and not stage.is_per_row:
                place = operands[0].place
                if (place.operand or 0) >= first_result and uses[place] == 1:
                    stage.instructions[i] = Instruction("stream", operands)
                    yield place


def _bytes_to_next_block(place: Place, blocks: Blocks) -> int:
    """0 unless a block is one run of the operand, and the next block another."""
    if not place.step:
        return 0
    row_step = place.rows[-1][1][0] if place.rows else 0
    if blocks.block_width < blocks.width:
        return blocks.block_width * place.step if row_step or blocks.rows == 1 else 0
    is_one_run = blocks.block_rows == 1 or row_step == blocks.width * place.step
    return blocks.block_rows * row_step if is_one_run else 0


def _shorten(
    distances: dict[Place, int],
    stages: Sequence[Stage],
    shares: Sequence[tuple[int, int]],
    blocks: Blocks,
) -> None:
    """What is fetched sooner than its first stage needs it only crowds the cache."""
    waiting = {place for place, ahead in distances.items() if ahead == blocks.elements * place.step}
    for stage, (_, end) in zip(stages, shares, strict=True):
        for place in waiting.intersection(operand.place for operand in stage.all_operands()):
            waiting.remove(place)
            needed = (blocks.elements - end) * place.step + _LEAD_BYTES
            distances[place] = needed if stage.instructions else max(_LEAD_BYTES, distances[place])


def _with_fetches(
    stage: Stage, distances: dict[Place, int], share: tuple[int, int], blocks: Blocks
) -> list[Instruction]:
    """Its whole program. The fetches lie apart in it, since a burst of them would stall."""
    (begin, end), program = share, list(stage.instructions)
    if not program:
        return program
    count = len(program)
    for i, (place, ahead) in enumerate(distances.items() if end > begin else ()):
        step = math.ceil(16 * place.step * (end - begin) / blocks.elements)
        operand = Operand(place, step, step * blocks.block_width)
        fetch = Instruction("fetch", (operand,), ahead + begin * place.step)
        program.insert(i + count * i // len(distances), fetch)
    return [*program, Instruction("end", ())]


def _shares(stages: Sequence[Stage], elements: int) -> list[tuple[int, int]]:
    """The elements of the next block that each stage fetches, by the time that it takes."""
    costs = [0 if stage.is_per_row or stage.kind == "gather" else stage.cost for stage in stages]
    ends = [round(elements * done / sum(costs)) for done in accumulate(costs)]
    return list(pairwise([0, *ends]))

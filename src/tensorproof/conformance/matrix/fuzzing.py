"""The fuzzer's cells, and the way between a fuzzed case and its name."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from tensorproof.conformance.contracts import CONTRACTS
from tensorproof.conformance.contracts.common.cases import Case, Cell
from tensorproof.conformance.contracts.common.choices import (
    Choices,
    Made,
    TooLargeError,
    name_of,
    parse,
)
from tensorproof.conformance.contracts.common.draft import Draft

CHECK = "fuzz"


def cells(op: str, check: str) -> Iterator[Cell]:
    return (c._replace(check=check) for c in CONTRACTS[op].cells() if c.check == "values")


def build(cell: Cell, source: Random | Made) -> tuple[Case, Choices]:
    choices = Choices(source)
    case = CONTRACTS[cell.op].fuzz(Draft(cell, choices))
    return replace(case, name=name_of(choices.made)), choices


def random_name(cell: Cell, rng: Random) -> str:
    while True:
        try:
            return build(cell, rng)[0].name
        except TooLargeError:
            continue


def case_named(cell: Cell, name: str) -> Case:
    try:
        case, choices = build(cell, parse(name))
    except TooLargeError:
        raise ValueError(f"{cell.id}/{name} is larger than any fuzzed case may be") from None
    if choices.made != parse(name):
        raise ValueError(f"unknown case {name!r} of {cell.id}; did you mean {case.name}?")
    return case

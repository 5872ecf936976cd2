"""What `compare` found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorproof.conformance.comparison.distances import Difference
from tensorproof.conformance.comparison.faults import OpFault, suspect_text
from tensorproof.conformance.comparison.trail import Parting
from tensorproof.text import printable

_OUTPUTS_SHOWN = 5
_ONE_SIDED = 4
_CAUSES = {
    "conditioning": "It magnifies rounding, its own or earlier: it is ill conditioned here.",
    "suspect": "A suspect op has run by then, and is the likeliest cause.",
    "tie": "Its operands lie within rounding of a tie or a threshold, so either answer is right.",
    "data": "The function gave it other data in each run, as from a random generator of its own.",
    "path": "The function took another path in each run.",
}


@dataclass(frozen=True)
class Run:
    """The function on one device."""

    device: str
    outputs: Mapping[str, object]
    """By place in what it returned, with a NumPy array for each tensor and number."""
    error: Exception | None
    fault: OpFault | None
    judged: Mapping[str, int]
    """How many calls of each op, up to the first fault."""
    error_ratios: Mapping[str, float]
    """For each op, its largest error over its bound."""
    suspects: Mapping[str, float]
    """The ops that met their bounds but passed the usual error, with the largest ratio to it."""
    not_judged: Mapping[tuple[str, str], int]
    """Calls by op and reason."""


def one_sided(run: Run, other: Run) -> dict[str, float]:
    """The run's suspects, but for those that err alike in both, which is the data's doing."""
    return {
        op: ratio
        for op, ratio in run.suspects.items()
        if ratio > _ONE_SIDED * other.suspects.get(op, 0)
    }


@dataclass(frozen=True, repr=False)
class CompareResult:
    """Print it for the first op at fault on each device, and how far the outputs are apart."""

    runs: tuple[Run, Run]
    faults: Sequence[OpFault]
    """The first of each device that has one, in the function's order."""
    differences: Sequence[Difference]
    """One for each output. Empty if a run raised."""
    parting: Parting | None
    """Where the runs first part, if the outputs do and no op is at fault."""
    tolerance: float
    """The relative difference past which floats have parted. It has no bearing on `ok`."""

    @property
    def ok(self) -> bool:
        """Whether both runs finished, and no op broke its bound."""
        return not self.faults and all(run.error is None for run in self.runs)

    @property
    def fault(self) -> OpFault | None:
        return self.faults[0] if self.faults else None

    @property
    def suspects(self) -> dict[tuple[str, str], float]:
        """By device and op, an error that is within its bound, but unusual on that device alone."""
        return {
            (run.device, op): ratio
            for run, other in (self.runs, self.runs[::-1])
            for op, ratio in one_sided(run, other).items()
        }

    @property
    def agree(self) -> bool:
        """Whether both runs finished, with outputs that differ by no more than rounding."""
        finished = all(run.error is None for run in self.runs)
        return finished and not any(difference.parts for difference in self.differences)

    def __bool__(self) -> bool:
        """`ok`, so that `assert compare(...)` can fail."""
        return self.ok

    def __repr__(self) -> str:
        lines = list(map(repr, self.faults))
        lines += [*_run_lines(*self.runs), *_run_lines(*self.runs[::-1])]
        if all(run.error is None for run in self.runs):
            lines += self._output_lines()
        return printable("\n".join(lines))

    def _output_lines(self) -> list[str]:
        differences = sorted(self.differences, key=lambda d: (not d.parts, -d.relative))
        if not differences:
            return ["The function returns nothing to compare."]
        if not any(d.unequal for d in differences):
            return ["The outputs are equal."]
        if self.agree:
            widest = max(differences, key=lambda d: d.largest)
            return ["The outputs agree. The largest difference:", _difference_line(widest)]
        parted = [d for d in differences if d.parts]
        lines = ["The outputs part" + ", though every op met its bound" * self.ok + ":"]
        lines += map(_difference_line, parted[:_OUTPUTS_SHOWN])
        if len(parted) > _OUTPUTS_SHOWN:
            lines.append(f"  and {len(parted) - _OUTPUTS_SHOWN} more of {len(differences)} outputs")
        if (parting := self.parting) is not None:
            layers = f" in {' > '.join(parting.layers)}" * bool(parting.layers)
            lines.append(f"They first part at {parting.op}{layers}. {_CAUSES[parting.cause]}")
            lines += [f"  {parting.source}"] * bool(parting.source)
        elif self.ok:
            lines.append("Look for ill conditioning, a tie, or Python state that the runs change.")
        return lines


def _run_lines(run: Run, other: Run) -> list[str]:
    lines = []
    if run.fault is None and run.judged:
        count = sum(run.judged.values())
        calls = "its one call met its bound" if count == 1 else f"{count:,} calls met their bounds"
        lines.append(f"On {run.device}, {calls}.")
    lines += [suspect_text(run.device, op, ratio) for op, ratio in one_sided(run, other).items()]
    for (op, reason), count in run.not_judged.items():
        lines.append(f"Not judged on {run.device}: {count:,} of {op}, where {reason}.")
    if run.error is not None and (run.fault is None or run.fault.error is not run.error):
        lines.append(f"On {run.device} the function raised {type(run.error).__name__}: {run.error}")
    return lines


def _difference_line(difference: Difference) -> str:
    head = f"  {difference.name}, {difference.form}"
    if " against " in difference.form:
        return head
    if "float" not in difference.form:
        return f"{head}: {difference.unequal:,} of {difference.size:,} elements differ"
    return f"{head}: up to {difference.largest:.2g}, and {difference.relative:.2g} of the norm"

"""One run of `verify`: the cases in order, the level that the kernel has met, and the report."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorproof.conformance.verification.bounds.shadows import NoBound
from tensorproof.conformance.verification.precision import Precision, tightest_first
from tensorproof.conformance.verification.verify import behaviour, causes, describe, schedule
from tensorproof.conformance.verification.verify.calls import Outcome
from tensorproof.conformance.verification.verify.case import Case, dtype_name
from tensorproof.conformance.verification.verify.comparison import Comparison, worst_ratio
from tensorproof.conformance.verification.verify.examiner import (
    Fault,
    ReferenceInexact,
    SetAside,
    Trial,
    value_fault,
)
from tensorproof.conformance.verification.verify.options import is_under
from tensorproof.conformance.verification.verify.pairing import Pairing
from tensorproof.conformance.verification.verify.result import VerifyResult, blank_report
from tensorproof.conformance.verification.verify.script import LARGEST_BYTES, Reproduction
from tensorproof.conformance.verification.verify.shrink import Shrinker
from tensorproof.conformance.verification.verify.sources import Source, source_of
from tensorproof.conformance.verification.verify.values import Planned, Values, other_state

# At another size these say that the kernel does not take it. Any other error is an accident.
_REFUSALS = (AssertionError, ValueError, NotImplementedError)


@dataclass
class _Failure:
    trial: Trial
    fault: Fault


class _Stop(Exception):
    """The kernel meets no level, so no further case can change the verdict."""


def name_of(function: object) -> str:
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", None) or type(function).__name__
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else str(name)


class Verification:
    """`on_report` gets the report whenever it has changed, in case the kernel ends the process."""

    def __init__(
        self,
        pairing: Pairing,
        on_report: Callable[[dict[str, Any]], None] = lambda report: None,
        sources: tuple[Source, Source] | None = None,
    ) -> None:
        self._pairing, self._examiner, self._options = pairing, pairing.examiner, pairing.options
        self._on_report, self._sources = on_report, sources
        names = name_of(self._examiner.kernel.function), name_of(self._examiner.reference.function)
        self.report = blank_report(*names, self._options.precision)
        self._levels = list(tightest_first(self._examiner.narrow is not None))
        self._allowed = self._levels[: self._levels.index(self._options.precision) + 1]
        self._failure: _Failure | None = None
        self._on_example: Outcome | None = None
        self._values: Values | None = None
        self._offered: list[str] = []
        self._told_from_zeros: dict[str, bool] = {}
        self._nearest = -1.0
        self._has_bounded = False
        # From then on, calls of the kernel only seek the cause of its failure and a small case.
        self.is_diagnosing = False

    @torch.inference_mode(False)
    def run(self) -> VerifyResult:
        started, report, arguments = time.perf_counter(), self.report, self._pairing.arguments
        device = self._examiner.kernel.device or next(iter(arguments.examples.values())).device
        report["environment"], report["warnings"] = (
            describe.environment(device),
            self._pairing.warnings,
        )
        try:
            with suppress(_Stop):
                self._run_cases()
                self._require_names_used()
        except NoBound as error:
            report["reason"] = str(error)
        if self._failure is not None or report["reason"] is None:
            report["reason"] = None
            self._conclude()
        self._note_interpreter()
        report["seconds"] = round(time.perf_counter() - started, 3)
        return VerifyResult(report, self._failure.fault.raised if self._failure else None)

    def _note_interpreter(self) -> None:
        record = self._examiner.kernel.interpreter
        if record.version is not None:
            self.report["environment"]["triton"] = f"{record.version}, interpreted"
        for warning in record.warnings:
            self._warn(warning)

    def _run_cases(self) -> None:
        pairing, examiner, example = self._pairing, self._examiner, self._pairing.example
        work = examiner.bounds(example, examiner.allowance(self._levels[0])).work
        if self._wants("example"):
            self._on_example = self._judge(example)
        if self._wants("repeat"):
            self._repeat(replace(example, case=replace(example.case, name="repeat")))
        start = replace(example.case, cotangents=None)
        values = self._values = Values(start, pairing.fixed, self._options.seed, examiner.accepts)
        state = other_state(pairing.variable_state(), self._options.seed)
        if not values.can_change and not state:
            self._warn("no input can be varied, so only the example's values are judged")
        signs = schedule.with_state(values.signs(), state)
        ordinary = self._judge_plan(signs) if self._wants(signs.name) else self._first_sound(signs)
        if ordinary and values.can_change and self._wants("refill"):
            self._refill(replace(ordinary, case=replace(ordinary.case, name="refill")))
        if pairing.differentiated and self._wants("no-grad"):
            self._without_gradients(ordinary or example)
        smaller = self._smaller(start, values, work) if ordinary else None
        like = replace(smaller.case, cotangents=None) if smaller else start
        for plan in values.plans(like, examiner.narrow, bool(pairing.differentiated)):
            if self._wants(plan.name):
                self._judge_plan(schedule.with_state(plan, state))
        self._layouts(smaller or ordinary or example)
        self._sizes(start, values, work)
        if self._wants("batch"):
            invariant = behaviour.is_batch_invariant(examiner, ordinary or example, pairing.axes)
            self.report["batch_invariant"] = invariant

    def _wants(self, name: str) -> bool:
        self._offered.append(name)
        return self._options.wants(name)

    def _require_names_used(self) -> None:
        for option, names in (("cases", self._options.cases), ("skip", self._options.skip)):
            for name in names:
                if not any(is_under(case, name) for case in self._offered):
                    kinds = dict.fromkeys(case.partition("/")[0] for case in self._offered)
                    raise ValueError(
                        f"{option} names {name!r}, which is no case; "
                        f"they start with {', '.join(kinds)}"
                    )

    def _first_sound(self, plan: Planned) -> Trial | None:
        for attempt in plan.attempts:
            try:
                return self._examiner.trial(attempt())
            except SetAside as error:
                reason = str(error)
        if self._options.wants(plan.name):
            self._record(plan.name, "set-aside", reason)
        return None

    def _judge_plan(self, plan: Planned) -> Trial | None:
        """The trial, if the kernel passed it."""
        trial = self._first_sound(plan)
        return trial if trial and self._judge(trial) else None

    def _smaller(self, example: Case, values: Values, work: int) -> Trial | None:
        """A cheaper stand-in for a costly example, if the kernel turns out to take it."""
        examiner = self._examiner
        fewer = schedule.with_fewer_rows(example, work, examiner.accepts)
        if fewer is example:
            return None
        with suppress(SetAside, NoBound):
            trial = examiner.trial(values.case("batch", {}, like=fewer))
            if self._options.may_run("batch") and examiner.fault(trial, self._loosest()) is None:
                return trial
        return None

    def _layouts(self, trial: Trial) -> None:
        for case, has_same_values in schedule.other_layouts(trial.case):
            if not self._wants(case.name):
                continue
            if has_same_values:
                self._judge(replace(trial, case=case))
            else:
                self._judge_plan(Planned(case.name, [lambda case=case: case]))

    def _sizes(self, example: Case, values: Values, budget: int) -> None:
        axes = self._pairing.axes
        resting = [axis for axis in axes if axis.at_rest < axis.length] if axes[1:] else []
        if resting:
            small = schedule.at_rest(example, resting)
            plan = Planned(small.name, [lambda: values.at_size(small.name, small, False)])
            if not (self._judge_plan if self._wants(plan.name) else self._first_sound)(plan):
                resting = []
        for axis in axes:
            sweep = schedule.SizeSweep(example, axis, resting, values, budget)
            for length, plan in sweep.plans(self._options.cases):
                if self._wants(plan.name) and (trial := self._judge_plan(plan)):
                    sweep.note(length, next(iter(trial.bounds.values())).work)
            tried = [c for c in self.report["cases"] if is_under(c["name"], f"size/{axis.name}")]
            if tried and all(case["status"] == "set-aside" for case in tried):
                self._warn(
                    f"the reference takes no other size of `{axis.name}`; name that axis in every "
                    "input that has it"
                )

    def _without_gradients(self, trial: Trial) -> None:
        """A kernel often has another path for when nothing requires a gradient."""
        plain = trial.plain
        results = {n: t for n, t in plain.results.items() if not n.startswith("gradient of ")}
        case = replace(trial.case, name="no-grad", cotangents={})
        self._judge(Trial(case, replace(plain, results=results, cotangents={})))

    def _judge(self, trial: Trial) -> Outcome | None:
        """What the kernel gave, if that was right."""
        examiner, case = self._examiner, trial.case
        outcome = examiner.call(trial)
        if isinstance(outcome, Fault):
            declines = case.is_kind("size") and isinstance(outcome.raised, _REFUSALS)
            if outcome.check == "exception" and (declines or case.is_kind("layout")):
                self._record(case.name, "refused", outcome.reason)
                return None
            raise self._fail(trial, outcome)
        try:
            if (fault := examiner.stray_write(trial, outcome)) is not None:
                self._require_reference_takes(case)
                raise self._fail(trial, fault)
            found = self._at_tightest_level(trial, outcome)
        except (SetAside, NoBound) as error:
            if isinstance(error, ReferenceInexact) and case.is_kind("example"):
                self._pass_as_plain_pytorch(trial, outcome, str(error))
                return outcome
            self._record(case.name, "set-aside", str(error))
            return None
        self._note_pass(trial, outcome, found)
        return outcome

    def _pass_as_plain_pytorch(self, trial: Trial, outcome: Outcome, note: str) -> None:
        """Some of PyTorch's own ops accumulate in 16 bits. "eager" allows what those do."""
        self._warn(f"{note} on the example, and the kernel is only shown to be no worse")
        del self._levels[: self._levels.index("eager")]
        if "eager" in self._allowed:
            self._has_bounded = True
            self._record(trial.case.name, "pass", note)
        else:
            asked = self._examiner.allowance(self._options.precision)
            fault = value_fault(self._examiner.compared(trial, outcome, asked))
            self._failure = _Failure(trial, fault)
            self._record_failure(self._failure)

    def _require_reference_takes(self, case: Case) -> None:
        if case.is_kind("layout"):
            self._examiner.trial(case)

    def _at_tightest_level(self, trial: Trial, outcome: Outcome) -> list[Comparison]:
        """Gives up each level that this case refutes. A case that is set aside refutes none."""
        examiner = self._examiner

        def at(level: Precision) -> list[Comparison]:
            return examiner.compared(trial, outcome, examiner.allowance(level))

        if worst_ratio(found := at(self._levels[0])) <= 1:
            return found
        self._require_reference_takes(trial.case)
        examiner.require_sound(trial, outcome)
        while self._levels and worst_ratio(found := at(self._levels[0])) > 1:
            del self._levels[0]
        if not self._levels:
            asked = at(self._options.precision)
            raise self._fail(trial, value_fault(asked if worst_ratio(asked) > 1 else found))
        if self._levels[0] not in self._allowed and self._failure is None:
            self._failure = _Failure(trial, value_fault(at(self._options.precision)))
        return found

    def _note_pass(self, trial: Trial, outcome: Outcome, found: list[Comparison]) -> None:
        case, worst = trial.case, worst_ratio(found)
        if self._failure is not None and self._failure.trial is trial:
            self._record_failure(self._failure)
            return
        for comparison in found:
            name, is_blind = comparison.name, comparison.passes_zeros
            self._told_from_zeros[name] = self._told_from_zeros.get(name, False) or not is_blind
            self._has_bounded |= bool(comparison.bound.isfinite().any())
            if case.name == "example":
                if is_blind:
                    self._warn(f"on the example inputs, {name} cannot be told from zeros")
                got, wanted = outcome.results[name].dtype, trial.plain.results[name].dtype
                if got != wanted:
                    self._warn(
                        f"{name} is {dtype_name(got)}, and the reference's {dtype_name(wanted)}"
                    )
        if missing := [name for name in trial.plain.results if name not in outcome.results]:
            self._warn(f"the kernel gives no {', no '.join(missing)}, which is not judged")
        if found and worst > self._nearest:
            self._nearest = worst
            self.report["picture"] = describe.picture(case, max(found, key=lambda c: c.worst))
        self._record(case.name, "pass", error_ratio=worst)

    def _repeat(self, trial: Trial) -> None:
        fault = behaviour.repeat(self._examiner, trial)
        if fault is not None and (self._options.deterministic or fault.check != "repeat"):
            fault.reason += "; if it may, pass deterministic=False" * (fault.check == "repeat")
            raise self._fail(trial, fault)
        if fault is not None:
            self._warn(fault.reason)
        self._record("repeat", "pass")

    def _refill(self, trial: Trial) -> None:
        example = self._pairing.example
        try:
            fault = behaviour.refill(self._examiner, example, trial, self._loosest())
        except (SetAside, NoBound) as error:
            self._record("refill", "set-aside", str(error))
            return
        if fault is not None:
            raise self._fail(trial, fault)
        self._record("refill", "pass")

    def _loosest(self) -> Precision:
        return tightest_first(self._examiner.narrow is not None)[-1]

    def _record(
        self, name: str, status: str, note: str | None = None, error_ratio: float | None = None
    ) -> None:
        ratio = None if error_ratio is None else describe.ratio(error_ratio)
        self.report["cases"].append(
            {"name": name, "status": status, "error_ratio": ratio, "note": note}
        )
        self._note_interpreter()
        self._on_report(self.report)

    def _warn(self, warning: str) -> None:
        if warning not in self.report["warnings"]:
            self.report["warnings"].append(warning)

    def _fail(self, trial: Trial, fault: Fault) -> _Stop:
        """This replaces a failure that a looser level excused, as the better lead to the cause."""
        self._failure, self._levels = _Failure(trial, fault), []
        self._record_failure(self._failure)
        return _Stop()

    def _record_failure(self, failure: _Failure) -> None:
        case, fault = failure.trial.case, failure.fault
        unknown = dict.fromkeys(("cause", "explanation", "small", "script"))
        self.report["verdict"] = "fail"
        self.report["failure"] = describe.fault_json(case, fault) | unknown
        self._record(
            case.name, "fail", fault.reason, fault.comparison.worst if fault.comparison else None
        )

    def _conclude(self) -> None:
        report = self.report
        if self._failure is not None:
            report["precision"] = self._levels[0] if self._levels else None
            self._explain(self._failure)
            return
        passed = [case["name"] for case in report["cases"] if case["status"] == "pass"]
        judged = [case for case in report["cases"] if case["name"] not in ("repeat", "refill")]
        if not passed or (judged and not self._has_bounded):
            notes = [case["note"] for case in report["cases"] if case["note"]]
            report["reason"] = "no case could be judged" + (f": {notes[0]}" if notes else "")
            return
        report["verdict"], report["precision"] = "pass", self._levels[0]
        for name, is_told in self._told_from_zeros.items():
            if not is_told and judged[1:]:
                self._warn(f"on no input can {name} be told from zeros")

    def _explain(self, failure: _Failure) -> None:
        pairing, examiner, level = self._pairing, self._examiner, self._options.precision
        trial, fault, entry = failure.trial, failure.fault, self.report["failure"]
        self.report["picture"] = fault.comparison and describe.picture(trial.case, fault.comparison)
        self.is_diagnosing = True
        self._on_report(self.report)
        earlier = None if trial is pairing.example else self._on_example
        # An error that only extreme values show is of their making, whatever level covers it.
        if self._levels and not trial.case.is_kind(*causes.EXTREME):
            cause: causes.Cause | None = causes.looser_level(
                self._levels[0], examiner.narrow is not None
            )
        else:
            cause = causes.likely_cause(examiner, trial, fault, level, pairing.axes, earlier)
        entry["cause"], entry["explanation"] = cause or (None, None)
        self._on_report(self.report)
        check = "refill" if cause and cause.name == "stale result" else fault.check
        if check in ("repeat", "refill"):
            trial = pairing.example
        else:
            shrinker = Shrinker(
                examiner, trial, fault, level, pairing.example.case if earlier else None
            )
            varied = [name for name in pairing.arguments.floats if name not in pairing.fixed]
            shrinker.shrink(pairing.axes, self._values.varied if self._values else varied)
            if shrinker.trial is not trial:
                trial = shrinker.trial
                entry["small"] = describe.fault_json(trial.case, shrinker.fault)
        headline = f"{self.report['kernel']} fails: {(entry['small'] or entry)['reason']}"
        entry["script"] = self._reproduction(check).script(
            trial.case, trial.plain.outputs, headline
        )
        if entry["script"] is None:
            self._warn(
                f"the inputs take more than {LARGEST_BYTES >> 20} MiB, so there is no script; "
                f"cases={entry['case']!r} runs the failing case alone"
            )

    def _reproduction(self, check: str) -> Reproduction:
        pairing, examiner, options = self._pairing, self._examiner, self._options
        kernel, reference = self._sources or (
            source_of(examiner.kernel.function),
            source_of(examiner.reference.function),
        )
        given: dict[str, object] = {
            "precision": options.precision if options.precision != "eager" else None,
            "gradients": pairing.differentiated,
            "fixed": options.fixed if check == "refill" else None,
            "mutates": options.mutates,
            "device": options.device,
            "seed": options.seed,
            "cases": check if check in ("repeat", "refill") else "example",
        }
        chosen = {name: value for name, value in given.items() if value}
        interprets = examiner.kernel.interpreter.version is not None
        return Reproduction(pairing.arguments, kernel, reference, pairing.pairs, chosen, interprets)

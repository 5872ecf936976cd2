"""One run of `verify`: its cases, in order."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tensorproof.conformance.matrix.waivers import covering, is_under
from tensorproof.conformance.verification.bounds.shadows import NoBound
from tensorproof.conformance.verification.verify import behaviour, schedule, waiving
from tensorproof.conformance.verification.verify.calls import Outcome, gradient_name
from tensorproof.conformance.verification.verify.case import Case, SetAside
from tensorproof.conformance.verification.verify.compiled import always_compiled
from tensorproof.conformance.verification.verify.examiner import Trial
from tensorproof.conformance.verification.verify.explanation import Explanation
from tensorproof.conformance.verification.verify.judge import Judge, Stop
from tensorproof.conformance.verification.verify.modules import attributes_kept
from tensorproof.conformance.verification.verify.pairing import Pairing
from tensorproof.conformance.verification.verify.result import VerifyResult
from tensorproof.conformance.verification.verify.sources import Source
from tensorproof.conformance.verification.verify.values import Planned, Values, other_state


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
        self._judge = Judge(pairing, on_report)
        self.report = self._judge.report
        self._passed_example: Outcome | None = None
        self._values: Values | None = None
        self._offered: list[str] = []
        # From then on, calls of the kernel only seek the cause of its failure and a small case.
        self.is_diagnosing = False

    @torch.inference_mode(False)
    def run(self) -> VerifyResult:
        # What it caches meanwhile may come from parameters that it was only lent.
        with attributes_kept(self._examiner.kernel.function), always_compiled():
            return self._run()

    def _run(self) -> VerifyResult:
        started, report, judge = time.perf_counter(), self.report, self._judge
        try:
            with suppress(Stop):
                self._run_cases()
                self._require_names_used()
        except NoBound as error:
            report["reason"] = None if judge.failure else str(error)
        if report["reason"] is None:
            judge.conclude()
        waiving.settle(report, self._options.waivers)
        waiving.review(report, self._options, self._offered)
        if judge.failure is not None:
            explanation = Explanation(self._pairing, judge.failure, report, self._passed_example)
            self.is_diagnosing = True
            self._on_report(report)
            # After a fault on a GPU, nothing more can be asked of it.
            if not isinstance(judge.failure.fault.raised, torch.AcceleratorError):
                explanation.add_cause()
                self._on_report(report)
                explanation.add_small_case(self._values, self._sources)
        judge.note_interpreter()
        report["seconds"] = round(time.perf_counter() - started, 3)
        return VerifyResult(report, judge.failure.fault.raised if judge.failure else None)

    def _run_cases(self) -> None:
        pairing, examiner, example = self._pairing, self._examiner, self._pairing.example
        work = examiner.bounds(example, examiner.allowance("strict")).work
        if self._wants("example"):
            self._passed_example = self._judge.judge(example)
        if self._wants("repeat"):
            self._judge.repeat(replace(example, case=replace(example.case, name="repeat")))
        start = replace(example.case, cotangents=None)
        values = self._values = Values(start, pairing.fixed, self._options.seed, examiner.accepts)
        state = other_state(pairing.variable_state(), self._options.seed)
        if not values.can_change and not state:
            self._judge.warn("no input can be varied, so only the example's values are judged")
        signs = schedule.with_state(values.signs(), state)
        ordinary = self._judge_plan(signs) if self._wants(signs.name) else self._first_sound(signs)
        lacks_other_values = self._is_waived(signs.name)
        if lacks_other_values:
            ordinary = None
        elif ordinary and values.can_change:
            self._after_example(ordinary)
        if pairing.differentiated and self._wants("no-grad"):
            self._without_gradients(ordinary or example)
        smaller = self._smaller(start, values, work) if ordinary else None
        like = replace(smaller.case, cotangents=None) if smaller else start
        has_ranks = examiner.sampler.seen.ranks
        for plan in values.plans(like, examiner.narrow, bool(pairing.differentiated), has_ranks):
            trial = self._wants(plan.name) and self._judge_plan(schedule.with_state(plan, state))
            if lacks_other_values and trial and not self._is_waived(plan.name):
                lacks_other_values = False
                self._after_example(trial)
        if lacks_other_values:
            self._after_example(None)
        self._layouts(smaller or ordinary or example)
        self._sizes(start, values, work)
        if self._wants("batch"):
            self.report["batch_invariant"], amiss = behaviour.in_smaller_batches(
                examiner, ordinary or example, pairing.axes, self._judge.loosest()
            )
            if amiss:
                self._judge.warn(f"{amiss}; if it is to take other batches, name that axis in axes")

    def _is_waived(self, name: str) -> bool:
        """The command skips a waived case once it has ended a worker."""
        options = self._options
        if any(is_under(name, skipped) for skipped in options.skip):
            return covering(options.waivers, name) is not None
        return any(case["waived"] and case["name"] == name for case in self.report["cases"])

    def _after_example(self, other: Trial | None) -> None:
        """`other` has values that are not the example's, and that the kernel gets right."""
        for name in filter(self._wants, ("refill", "interleave")):
            if other is None:
                self._judge.record(name, "set-aside", "it needs a case of values that passes")
            else:
                self._judge.after_example(replace(other, case=replace(other.case, name=name)))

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
            self._judge.record(plan.name, "set-aside", reason)
        return None

    def _judge_plan(self, plan: Planned) -> Trial | None:
        """The trial, if the kernel passed it."""
        trial = self._first_sound(plan)
        return trial if trial and self._judge.judge(trial) else None

    def _smaller(self, example: Case, values: Values, work: int) -> Trial | None:
        """A cheaper stand-in for a costly example, if the kernel turns out to take it."""
        examiner = self._examiner
        fewer = schedule.with_fewer_rows(example, work, examiner.accepts)
        if fewer is example:
            return None
        with suppress(SetAside, NoBound):
            trial = examiner.trial(values.case("batch", {}, like=fewer))
            if (
                self._options.may_run("batch")
                and examiner.fault(trial, self._judge.loosest()) is None
            ):
                return trial
        return None

    def _layouts(self, trial: Trial) -> None:
        # Rows that share their memory cannot be overwritten. A gradient may come so all the same.
        written = [
            n for n in (*trial.plain.changed, *self._examiner.scratch) if n in trial.case.tensors
        ]
        shared = {f"layout/broadcast/{name}" for name in written}
        for case, has_same_values in schedule.other_layouts(trial.case):
            if case.name in shared or not self._wants(case.name):
                continue
            if has_same_values:
                self._judge.judge(replace(trial, case=case))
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
                self._judge.warn(
                    f"the reference takes no other size of `{axis.name}`; name that axis in every "
                    "input that has it"
                )

    def _without_gradients(self, trial: Trial) -> None:
        """A kernel often has another path for when nothing requires a gradient."""
        plain = trial.plain
        results = {n: t for n, t in plain.results.items() if not n.startswith(gradient_name(""))}
        case = replace(trial.case, name="no-grad", cotangents={})
        self._judge.judge(Trial(case, replace(plain, results=results, cotangents={})))

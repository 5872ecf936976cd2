"""What a failure is given once it is found: its picture, its cause, a small case and a script."""

from typing import Any

from tensorproof.conformance.verification.verify import causes, describe
from tensorproof.conformance.verification.verify.calls import Outcome
from tensorproof.conformance.verification.verify.examiner import (
    Trial,
)
from tensorproof.conformance.verification.verify.judge import Failure
from tensorproof.conformance.verification.verify.options import OVER_CALLS
from tensorproof.conformance.verification.verify.pairing import Pairing
from tensorproof.conformance.verification.verify.script import LARGEST_BYTES, Reproduction
from tensorproof.conformance.verification.verify.shrink import Shrinker
from tensorproof.conformance.verification.verify.sources import Source, source_of
from tensorproof.conformance.verification.verify.values import Values


class Explanation:
    def __init__(
        self, pairing: Pairing, failure: Failure, report: dict[str, Any], on_example: Outcome | None
    ) -> None:
        """`on_example` is what the kernel gave for the example, if that was right."""
        self._pairing, self._examiner, self._options = pairing, pairing.examiner, pairing.options
        self._trial, self._fault = failure.trial, failure.fault
        self._report, self._entry = report, report["failure"]
        self._earlier = None if failure.trial is pairing.example else on_example
        wrong = failure.fault.comparison
        report["picture"] = wrong and describe.picture(failure.trial.case, wrong)

    def add_cause(self) -> None:
        examiner, trial, met = self._examiner, self._trial, self._report["precision"]
        cause: causes.Cause | None
        # An error that only extreme values show is of their making, whatever level covers it.
        if met is not None and not trial.case.is_kind(*causes.EXTREME):
            cause = causes.looser_level(met, examiner.narrow is not None)
        else:
            cause = causes.likely_cause(self._pairing, trial, self._fault, self._earlier)
        self._entry["cause"], self._entry["explanation"] = cause or (None, None)

    def add_small_case(self, values: Values | None, sources: tuple[Source, Source] | None) -> None:
        pairing, entry = self._pairing, self._entry
        check = "refill" if entry["cause"] == "stale result" else self._fault.check
        trial = pairing.example if check in OVER_CALLS else self._shrunk(values)
        headline = f"{self._report['kernel']} fails: {(entry['small'] or entry)['reason']}"
        reproduction = self._reproduction(check, sources)
        entry["script"] = reproduction.script(trial.case, trial.plain.outputs, headline)
        if entry["script"] is None:
            self._report["warnings"].append(
                f"the inputs take more than {LARGEST_BYTES >> 20} MiB, so there is no script; "
                f"cases={entry['case']!r} runs the failing case alone"
            )

    def _shrunk(self, values: Values | None) -> Trial:
        pairing, control = self._pairing, self._pairing.example.case if self._earlier else None
        shrinker = Shrinker(
            self._examiner, self._trial, self._fault, self._options.precision, control
        )
        unfixed = [name for name in pairing.arguments.floats if name not in pairing.fixed]
        shrinker.shrink(pairing.axes, values.varied if values else unfixed)
        if shrinker.trial is not self._trial:
            self._entry["small"] = describe.fault_json(shrinker.trial.case, shrinker.fault)
        return shrinker.trial

    def _reproduction(self, check: str, sources: tuple[Source, Source] | None) -> Reproduction:
        pairing, examiner, options = self._pairing, self._examiner, self._options
        kernel, reference = sources or (
            source_of(examiner.kernel.function),
            source_of(examiner.reference.function),
        )
        given: dict[str, object] = {
            "precision": options.precision if options.precision != "eager" else None,
            "gradients": self._trial.plain.cotangents and pairing.differentiated,
            "fixed": options.fixed if check in OVER_CALLS else None,
            "mutates": options.mutates,
            "device": options.device,
            "seed": options.seed,
            "cases": check if check in OVER_CALLS else "example",
        }
        chosen = {name: value for name, value in given.items() if value}
        interprets = examiner.kernel.interpreter.version is not None
        return Reproduction(pairing.arguments, kernel, reference, pairing.pairs, chosen, interprets)

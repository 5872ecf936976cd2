"""Waivers among the cases of `verify`, which are known only as they run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from tensorproof.conformance.matrix.waivers import Outcome, Waiver, apply_waivers, covering
from tensorproof.conformance.verification.verify.options import OVER_CALLS, Options

NOTHING_JUDGED = "no case could be judged"
_KINDS = ("example", *OVER_CALLS, "no-grad", "values", "layout", "size", "batch")


def settle(report: dict[str, Any], waivers: Sequence[Waiver]) -> None:
    """A kernel whose only failures are waived has not passed, so that has a verdict of its own."""
    is_clear = report["verdict"] == "pass"
    if (report["reason"] or "").startswith(NOTHING_JUDGED):
        # That may be for want of a bound, which a waiver of some other case does not excuse.
        tried = (case["name"] for case in report["cases"] if case["status"] != "refused")
        bounded = [name for name in tried if name not in OVER_CALLS]
        is_clear = all(covering(waivers, name) for name in bounded)
    if is_clear and any(case["waived"] for case in report["cases"]):
        report["verdict"], report["reason"] = "waived", None


@dataclass(frozen=True)
class _Offered:
    names: dict[str, bool]
    """With whether each must pass for its waiver to be outdated."""
    open_kinds: Sequence[str]
    """The kinds that may have more cases than this run came to."""

    def reach(self, waiver: Waiver) -> Iterator[tuple[str, bool]]:
        yield from ((name, counts) for name, counts in self.names.items() if waiver.covers(name))
        start = waiver.pattern.partition("/")[0]
        for kind in self.open_kinds:
            if start.startswith("*") or fnmatchcase(kind, start):
                yield f"{kind}/...", True


def review(report: dict[str, Any], options: Options, offered: Sequence[str]) -> None:
    """Note the waivers that should go. `offered` are the cases before `cases` and `skip`."""
    judged = {c["name"]: c["status"] for c in report["cases"] if c["status"] in ("pass", "fail")}
    names = {name: name in judged or not options.wants(name) for name in offered}
    has_ended_early = report["verdict"] in ("fail", "none")
    # A size is offered only once the cost of those below it is known.
    filtered = ["size"] if options.axes and (options.cases or options.skip) else []
    catalog = _Offered(names, _KINDS if has_ended_early else filtered)
    outcomes = (Outcome(name, status) for name, status in judged.items())
    report["waivers"] = apply_waivers(options.waivers, outcomes, catalog).to_json()
    if report["failure"] is not None:
        unused = [w.pattern for w in options.waivers if not any(map(w.covers, offered))]
        report["warnings"] += _near_misses(report["failure"]["case"], unused)


def _near_misses(case: str, patterns: Sequence[str]) -> list[str]:
    """The run stopped too soon to call a waiver misspelled, though that may be why it stopped."""
    parts = case.split("/")
    names = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    close = (pattern for pattern in patterns if get_close_matches(pattern, names, cutoff=0.85))
    return [f"waiver {pattern} does not cover {case}, nor any case before it" for pattern in close]

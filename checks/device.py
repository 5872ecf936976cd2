"""Check a GPU in one run of under ten minutes, from the source tree and with no network.

`make check-device ARGS="..."` runs it. The exit status is 1 if any step failed.
"""

import argparse
import json
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from hardware.session import LOG_FILE, Outcome, Session
from hardware.steps import STEPS, Step

from tensorproof.cli.common import split_names, write_json
from tensorproof.conformance.matrix.selection import select

FORMAT = 1
SECONDS = 570
SUMMARY_FILE = "summary.json"


def refuse_users_files(folder: Path) -> None:
    """The reports have common names. They are ours to replace only beside a summary of ours."""
    with suppress(OSError, ValueError, AttributeError):
        keys = json.loads((folder / SUMMARY_FILE).read_bytes()).keys()
        if keys >= {"format", "device", "filters", "ok", "steps"}:
            return
    for name in (SUMMARY_FILE, LOG_FILE, *(name for step in STEPS.values() for name in step.files)):
        if (path := folder / name).exists() and path.stat().st_size:
            raise FileExistsError(f"{path} is from no earlier check; choose another --out")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    accelerator = "metal" if sys.platform == "darwin" else "cuda"
    add("--device", default=accelerator, metavar="D", help=f"default: {accelerator}")
    add("--out", type=Path, metavar="DIR", help="default: $OUT, or else reports/<device>")
    add("--steps", action="append", metavar="NAMES", help=f"only these of {', '.join(STEPS)}")
    add("--op", action="append", metavar="NAMES", help="only these ops")
    add("--dtype", action="append", metavar="NAMES", help="only these dtypes")
    add("--seconds", type=int, default=SECONDS, help=f"for the whole run; default: {SECONDS}")
    add("--sanitizer", metavar="PROGRAM", help="compute-sanitizer, if it is not on the PATH")
    arguments = parser.parse_args()

    arguments.device = arguments.device.lower()
    arguments.op, arguments.dtype = split_names(arguments.op), split_names(arguments.dtype)
    arguments.steps = split_names(arguments.steps) or list(STEPS)
    default_folder = os.environ.get("OUT") or f"reports/{arguments.device.replace(':', '-')}"
    arguments.out = arguments.out or Path(default_folder)
    try:
        if unknown := [name for name in arguments.steps if name not in STEPS]:
            raise ValueError(f"unknown step {unknown[0]!r}; choose from {', '.join(STEPS)}")
        if arguments.device == "auto":
            raise ValueError(f"name the device, or leave out --device for {accelerator}")
        if arguments.seconds < 1:
            raise ValueError("--seconds must be at least 1")
        select(arguments.op, arguments.dtype)
        refuse_users_files(arguments.out)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return arguments


def attempt(step: Step, session: Session, seconds: float) -> Outcome:
    try:
        return step.run(session, seconds)
    except Exception as error:  # time on a GPU is scarce, so the other steps still get theirs
        return Outcome("failed", [f"{type(error).__name__}: {error}"])


def run_steps(steps: dict[str, Step], session: Session, seconds: float) -> bool:
    """Each step gets its share of the time that is left, so what one saves passes to the rest."""
    deadline = time.monotonic() + seconds
    records: dict[str, dict[str, object]] = {name: {"status": "not reached"} for name in steps}

    def is_sound() -> bool:
        statuses = {record["status"] for record in records.values()}
        return statuses <= {"passed", "not run"}

    def write_summary() -> None:
        filters = {"ops": session.ops, "dtypes": session.dtypes}
        summary = {"format": FORMAT, "device": session.device, "filters": filters}
        write_json(session.folder / SUMMARY_FILE, summary | {"ok": is_sound(), "steps": records})

    write_summary()
    session.log.write_bytes(b"")
    # A report of an earlier run must not be taken for this one's.
    for name in (name for step in steps.values() for name in step.files):
        (session.folder / name).unlink(missing_ok=True)

    shares_left = sum(step.share for step in steps.values())
    for name, step in steps.items():
        started = time.monotonic()
        budget = max(0.0, deadline - started) * step.share / shares_left
        shares_left -= step.share
        print(f"{name}: at most {budget:.0f} s", file=sys.stderr, flush=True)
        outcome = attempt(step, session, budget)
        spent = time.monotonic() - started
        records[name] = asdict(outcome) | {"seconds": round(spent, 1), "budget": round(budget, 1)}
        write_summary()
        print(f"{name}: {outcome.status} ({spent:.0f} s)", *outcome.lines, sep="\n  ", flush=True)

    verdicts = "; ".join(f"{name} {record['status']}" for name, record in records.items())
    print(f"\n{session.device}: {verdicts}. The reports are in {session.folder}")
    return is_sound()


def main() -> int:
    arguments = parse_arguments()
    # Leave through the `finally` clauses, which end the commands that are running.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    session = Session(
        arguments.device, arguments.out, arguments.op, arguments.dtype, arguments.sanitizer
    )
    steps = {name: step for name, step in STEPS.items() if name in arguments.steps}
    return 0 if run_steps(steps, session, arguments.seconds) else 1


if __name__ == "__main__":
    sys.exit(main())

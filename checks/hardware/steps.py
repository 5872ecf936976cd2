"""The steps, in their order, and how each one's result is judged."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from hardware.gpt import LARGEST_KL, reference_device
from hardware.sanitizer import sanitize
from hardware.session import Outcome, Session, filters, read_report, working_seconds
from hardware.training import LARGEST_DIFFERENCE
from tensorproof.backends.cuda.diagnosis import parse_ordinal, require_usable
from tensorproof.bench.ops.rows import DTYPES, OPS, select_rows
from tensorproof.bench.ops.tables import goal_line
from tensorproof.bench.report import Report
from tensorproof.kernels.dtypes import as_dtype

_NAMES_SHOWN = 8


class Step(NamedTuple):
    run: Callable[[Session, float], Outcome]
    share: int
    """Its weight when the time is shared out."""
    files: tuple[str, ...] = ()


def doctor(session: Session, seconds: float) -> Outcome:
    path = session.folder / "doctor.json"
    finished = session.run(seconds, "tensorproof", "doctor", "--json", path)
    if (report := read_report(path)) is None:
        return finished.failure()
    findings = {finding["device"]: finding for finding in report["devices"]}
    if (finding := findings.get(session.family)) is None:
        known = ", ".join(findings)
        return Outcome("failed", [f"unknown device {session.device!r}; the devices are {known}"])
    if not finding["works"]:
        return Outcome("failed", [finding["problem"], *finding.get("other_problems", ())])
    return Outcome("passed", [f"{name}: {fact}" for name, fact in finding["environment"].items()])


def precompile(session: Session, seconds: float) -> Outcome:
    if session.family != "cuda":
        return Outcome("not run", [f"{session.device} has no kernels to compile"])
    architecture = require_usable(
        parse_ordinal(session.device.partition(":")[2] or None)
    ).architecture
    finished = session.run(seconds, "tensorproof", "doctor", "--compile-for", architecture)
    if finished.status != 0:
        return finished.failure()
    return Outcome("passed", finished.output.strip().splitlines()[-_NAMES_SHOWN:])


def matrix(session: Session, seconds: float) -> Outcome:
    path = session.folder / "matrix.json"
    options = ["--device", session.device, "--max-seconds", working_seconds(seconds)]
    chosen = filters(session.ops, session.dtypes)
    finished = session.run(seconds, "tensorproof", "conform", *options, *chosen, "--json", path)
    report = read_report(path)
    if report is None or "unavailable" in report["environment"]:
        return finished.failure()
    summary = report["summary"]
    lines = [f"{summary['pass']:,} of {summary['cells']:,} cells pass"]
    troubled: dict[str, list[str]] = {}
    for cell in report["cells"]:
        if cell["status"] != "pass":
            troubled.setdefault(cell["status"], []).append(cell["op"])
    for status, ops in troubled.items():
        lines.append(f"{len(ops):,} {status}, in {', '.join(dict.fromkeys(ops))}")
    return Outcome("failed" if troubled or finished.status != 0 else "passed", lines, summary)


_Verdict: TypeAlias = tuple[bool, list[str]]


def _within(what: str, figure: float | None, most: float) -> _Verdict:
    shown = "not finite" if figure is None else f"{figure:.2g}"
    return figure is not None and figure <= most, [f"{what}: {shown} (at most {most:g})"]


def _of_logits(report: Report, session: Session) -> _Verdict:
    is_sound, lines = _within(f"mean KL from {report['reference']}", report["mean_kl"], LARGEST_KL)
    for phase, timing in report.get("speed", {}).items():
        lines.append(f"{phase}: {timing['tokens_per_second']:,.1f} tokens a second")
    return is_sound, lines


def _of_training(report: Report, session: Session) -> _Verdict:
    what = f"relative difference of the losses and gradient norms from {report['reference']}"
    return _within(what, report["difference"], LARGEST_DIFFERENCE)


def _of_replay(report: Report, session: Session) -> _Verdict:
    is_near, lines = _within("mean KL from the run op by op", report["mean_kl"], LARGEST_KL)
    faults = {
        # A graph runs the very same kernels, where mx.compile fuses some.
        "the bits differ from those of the run op by op": session.family == "cuda"
        and not report["same_bits"],
        "the device's own replay was not used": session.family in ("cuda", "metal")
        and not report["own_replay"],
        "a bad index raised no error": not report["refuses_bad_index"],
    }
    found = [fault for fault, is_there in faults.items() if is_there]
    lines += [*found, f"a replayed decoding step is {report['speed_up']:.1f}x as fast"]
    return is_near and not found, lines


def model_step(
    name: str, share: int, judge: Callable[[Report, Session], _Verdict], module: str, *options: str
) -> Step:
    def run(session: Session, seconds: float) -> Outcome:
        if judge is not _of_replay and reference_device(session.device) is None:
            return Outcome(
                "not run", ["without the native kernels, numpy has only itself to match"]
            )
        path = session.folder / f"{name}.json"
        finished = session.run(seconds, f"hardware.{module}", session.device, path, *options)
        if (report := read_report(path)) is None:
            return finished.failure()
        is_sound, lines = judge(report, session)
        if finished.status != 0:
            lines += finished.failure().lines
        return Outcome("passed" if is_sound and finished.status == 0 else "failed", lines, report)

    return Step(run, share, (f"{name}.json",))


def bench(session: Session, seconds: float) -> Outcome:
    asked = [as_dtype(dtype).name for dtype in session.dtypes]
    ops = [op for op in session.ops if op in OPS] or session.ops
    dtypes = [dtype for dtype in asked if dtype in DTYPES] or asked
    try:
        select_rows("all", ops, dtypes)
    except ValueError as error:
        return Outcome("not run", [str(error)])
    path = session.folder / "bench.json"
    options = ["--device", session.device, "--max-seconds", working_seconds(seconds)]
    outputs = ["--json", path, "--plot", path.with_suffix(".png")]
    finished = session.run(
        seconds, "tensorproof", "bench", *options, *filters(ops, dtypes), *outputs
    )
    if (report := read_report(path)) is None:
        return finished.failure()

    rows, goals = report["rows"], report["goals"]
    timed = sum(row["ours"] is not None for row in rows)
    lines = [f"{timed} of {len(rows)} rows timed" + ("" if report["peer"] else ", without PyTorch")]
    lines += [f"{row['id']}: {row['error']}" for row in rows if row["error"]][:_NAMES_SHOWN]
    for peer, key in (("PyTorch", "summary"), ("bare MLX", "bare_summary")):
        lines += (f"{g['group']}: {g['geometric_mean']:.2f}x {peer}" for g in report[key])
    lines += map(goal_line, goals)
    if finished.status != 0 and timed == len(rows):
        lines += finished.failure().lines
    is_sound = finished.status == 0 and timed == len(rows)
    is_slow = any(goal["met"] is False for goal in goals)
    figures = {key: report[key] for key in ("ceilings", "summary", "bare_summary", "goals")}
    return Outcome("passed" if is_sound and not is_slow else "failed", lines, figures)


def training_speed(session: Session, seconds: float) -> Outcome:
    """On CUDA, a step of GPT-2's size may be no slower than eager PyTorch's."""
    asked = [as_dtype(dtype).name for dtype in session.dtypes]
    dtype = next((dtype for dtype in asked if dtype in DTYPES), "float32")
    path = session.folder / "training-speed.json"
    options = ["--device", session.device, "--dtype", dtype, "--json", path]
    finished = session.run(seconds, "tensorproof", "bench", "--train", *options)
    if (report := read_report(path)) is None:
        return finished.failure()
    [row] = report["rows"]
    line = f"{row['phase']}, in {dtype}: {row['ours']['median'] * 1e3:,.1f} ms"
    if row["ratio"] is None:
        return Outcome(
            "not run", [line, "there is no PyTorch for this device to compare with"], row
        )
    is_slow = session.family == "cuda" and row["ratio"] < 1
    lines = [line, f"{row['ratio']:.2f}x as fast as eager PyTorch"]
    return Outcome("failed" if is_slow or finished.status != 0 else "passed", lines, row)


# The sanitizer is last, because it can make use of whatever time is left.
STEPS = {
    "doctor": Step(doctor, 40, ("doctor.json",)),
    "compile": Step(precompile, 70),
    "matrix": Step(matrix, 250, ("matrix.json",)),
    "gpt": model_step("gpt", 35, _of_logits, "gpt"),
    "quantized": model_step("quantized", 35, _of_logits, "gpt", "quantized"),
    "training": model_step("training", 35, _of_training, "training"),
    "replay": model_step("replay", 25, _of_replay, "replay"),
    "bench": Step(bench, 170, ("bench.json", "bench.png")),
    "training-speed": Step(training_speed, 55, ("training-speed.json",)),
    "sanitizer": Step(sanitize, 55, ("sanitizer.txt",)),
}

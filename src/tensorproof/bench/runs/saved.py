"""Reading a saved run, which may be old, cut short or something else altogether."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeGuard

from tensorproof.bench.report import FORMAT, Report
from tensorproof.bench.timing import Timing

KINDS = {"ops": "ops", "model": "a model", "training": "a training step"}
LARGEST_BYTES = 128 << 20

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, object]


@dataclass(frozen=True)
class SavedRow:
    """It has no timing of ours if its result was wrong, or if the run did not reach it."""

    ours: Timing | None
    peer: Timing | None
    error: str | None
    peer_error: str | None


@dataclass(frozen=True)
class SavedRun:
    kind: str
    facts: dict[str, object]
    """What its times depend on besides our code: the machine, the threads, the model."""
    busy_cores: float
    rows: dict[str, SavedRow]


def is_run(report: object) -> bool:
    return isinstance(report, Mapping) and report.get("kind") in tuple(KINDS) and "rows" in report


def holds_run(path: Path) -> bool:
    """A pipe is not looked into, since it can be read only once."""
    try:
        return path.is_file() and is_run(_parsed(path))
    except (OSError, ValueError):
        return False


def read_run(source: Source, name: str) -> SavedRun:
    """Any fault is a ValueError that names the file, or a report in memory by `name`."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(f"`{name}` must be a path or a report's JSON, got {type(source).__name__}")
    name = name if isinstance(source, Mapping) else os.fspath(source)
    try:
        return _run(dict(source) if isinstance(source, Mapping) else _parsed(Path(source)))
    except OSError as error:
        raise ValueError(f"{name}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _parsed(path: Path) -> object:
    with path.expanduser().open("rb") as stream:
        content = stream.read(LARGEST_BYTES)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is cut short or not JSON ({error}); `tensorproof bench --json` writes a run"
        ) from None


def _run(report: object) -> SavedRun:
    if not isinstance(report, dict) or not is_run(report) or not isinstance(report["rows"], list):
        raise ValueError("it is not a run of `tensorproof bench`, so it cannot be set beside one")
    if report.get("format") != FORMAT:
        raise ValueError(
            f"its format is {report.get('format')!r:.20}, and this tensorproof reads {FORMAT}"
        )
    rows: dict[str, SavedRow] = {}
    for position, record in enumerate(report["rows"], 1):
        name = _row_name(record) if isinstance(record, dict) else None
        if name is None:
            raise ValueError(f"row number {position} has no `id` or `phase`")
        if name in rows:
            raise ValueError(f"it lists the row {name!r:.200} twice")
        ours, peer = (_timing(record.get(side), name) for side in ("ours", "peer"))
        error, peer_error = (str(record.get(key) or "") or None for key in ("error", "peer_error"))
        rows[name] = SavedRow(None if error else ours, peer, error, peer_error)
    busy = report.get("other_busy_cores")
    return SavedRun(report["kind"], _facts(report), busy if _is_amount(busy) else 0, rows)


def _row_name(record: Report) -> str | None:
    name = record.get("id", record.get("phase"))
    if not isinstance(name, str):
        return None
    # A prompt of another length is other work.
    return f"{name}, prompt of {record['prompt_tokens']}" if "prompt_tokens" in record else name


def _is_amount(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 <= value <= sys.float_info.max


def _timing(record: object, row: str) -> Timing | None:
    if record is None:
        return None
    if isinstance(record, dict):
        median, spread, samples = map(record.get, ("median", "spread", "samples"))
        if _is_amount(median) and 1e-12 < median < 1e12 and (spread is None or _is_amount(spread)):
            return Timing(median, spread, samples if isinstance(samples, int) else 1)
    raise ValueError(
        f"in the row {row!r:.200}, a timing needs a `median` in seconds and a `spread` or null"
    )


def _facts(report: Report) -> dict[str, object]:
    named = ("device", "model", "dtype", "compute")
    facts: dict[str, object] = {key: report[key] for key in named if key in report}
    if isinstance(environment := report.get("environment"), dict):
        facts |= environment
    if isinstance(peer := report.get("peer"), dict):
        facts |= {f"peer's {key}": peer[key] for key in ("version", "threads") if key in peer}
    return facts

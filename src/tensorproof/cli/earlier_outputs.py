"""Tells a command's earlier outputs from a user's own files, by their contents."""

import hashlib
import json
import re
from pathlib import Path

from tensorproof.kernels.profiling.profiler import is_replaceable
from tensorproof.pictures import has_mark

LARGEST_BYTES = 256 << 20

_CONFORMANCE = ("device environment summary cells",)
_TRAINING = ("device seconds",)
# Beside `format`, a command's JSON report has all the keys of one of these lists.
_JSON_KEYS = {
    "audit": _CONFORMANCE,
    "bench": ("kind device environment rows",),
    "chat": ("model device turns",),
    "conform": _CONFORMANCE,
    "diff": ("old new summary changes",),
    "doctor": ("auto devices", "nvrtc architectures"),
    "finetune": _TRAINING,
    "generate": ("model device text stop_reason", "model device texts seconds"),
    "perplexity": ("model device file perplexity",),
    "trace": ("model device first_overflow places",),
    "train": _TRAINING,
    "verify": ("kind kernel reference verdict cases",),
}
_PAGE_MARKS = (b"against the tensorproof contract</small></h1>", b'<script id="report"')
_VERIFY_PAGE_MARKS = (b'<meta name="generator" content="tensorproof verify">',)
_SEAL = "# Unless it is edited, `tensorproof verify --script` may replace this file: "
_JUNIT_START = re.compile(rb'<\?xml [^>]*>\s*<testsuites name="tensorproof"')


def is_earlier_output(path: Path, command: str, option: str) -> bool:
    """`option` is json, html, junit, plot, script or profile_trace."""
    if option == "profile_trace":
        return is_replaceable(path)
    if path.stat().st_size > LARGEST_BYTES:
        return False
    content = path.read_bytes()
    if option == "json":
        return _is_report(content, command)
    if option == "html":
        marks = _VERIFY_PAGE_MARKS if command == "verify" else _PAGE_MARKS
        return content.startswith(b"<!doctype html>") and all(mark in content for mark in marks)
    if option == "script":
        return sealed(content.decode(errors="replace").rpartition(_SEAL)[0]).encode() == content
    return bool(_JUNIT_START.match(content)) if option == "junit" else has_mark(content, "ratios")


def sealed(script: str) -> str:
    """With a last line that shows whether it has been edited since."""
    return f"{script}{_SEAL}{hashlib.sha256(script.encode()).hexdigest()[:16]}\n"


def _is_report(content: bytes, command: str) -> bool:
    try:
        report = json.loads(content) if b'"format"' in content else None
    except (ValueError, RecursionError):
        return False
    if not isinstance(report, dict) or type(report.get("format")) is not int:
        return False
    if "model" in report and _JSON_KEYS[command] is _TRAINING:
        return False  # The reports of `generate` and `perplexity` have a run's few keys too.
    return any(report.keys() >= set(keys.split()) for keys in _JSON_KEYS[command])

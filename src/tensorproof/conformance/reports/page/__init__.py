"""A report as one web page that needs no other file and no network."""

import base64
import hashlib
import html
import json
from pathlib import Path
from string import Template

from tensorproof.conformance.contracts.common.dtypes import ALL
from tensorproof.conformance.reports import display, terminal
from tensorproof.conformance.reports.display import Json
from tensorproof.text import printable

_SHOWN_AS_THEY_ARE = ("id", "op", "dtype", "check", "status", "cases", "failed_cases")
_SHOWN_IF_SET = ("index_dtype", "with_dtype", "to_dtype", "error_ratio", "worst_case", "kernel")


def report_as_html(report: Json) -> str:
    template, style, script = (
        Path(__file__).with_name(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    data = json.dumps(_printable(_model(report)), separators=(",", ":"), allow_nan=False)
    texts = {
        "subject": display.subject_of(report),
        "verdict": display.verdict(report),
        "plain": "\n".join(line.plain for line in terminal.render(report)),
    }
    return Template(template).substitute(
        {name: html.escape(printable(text)) for name, text in texts.items()},
        style=style,
        script=script,
        # The browser then runs nothing else and loads nothing, whatever the report holds.
        policy=f"default-src 'none'; style-src {digest(style)}; script-src {digest(script)}",
        # Without a "<", no text can end the element that holds it.
        data=data.replace("<", r"\u003c"),
    )


def digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _model(report: Json) -> Json:
    """What page.js draws."""
    return {
        "marks": display.MARKS,
        "dtypes": {dtype: display.short_dtype(dtype) for dtype in ALL},
        "summary": report["summary"],
        "environment": report["environment"],
        "lacks": display.lacking_groups(report),
        "findings": [
            finding | {"example": display.failure_facts(report, finding["example"])}
            for finding in report["findings"]
        ],
        "cells": [_cell(report, cell) for cell in report["cells"]],
    }


def _cell(report: Json, cell: Json) -> Json:
    failures = [
        {
            "case": failure["case"],
            "reason": failure["reason"],
            "cause": failure["cause"],
            "facts": display.failure_facts(report, failure, cell["kernel"]),
        }
        for failure in cell["failures"]
    ]
    return {
        **{name: cell[name] for name in _SHOWN_AS_THEY_ARE},
        **{name: cell[name] for name in _SHOWN_IF_SET if cell[name] is not None},
        "failures": failures,
    }


def _printable(value: object) -> object:
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return printable(value) if isinstance(value, str) else value

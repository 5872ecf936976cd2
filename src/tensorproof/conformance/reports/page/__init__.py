"""A report as one web page that needs no other file and no network."""

import base64
import hashlib
import html
import json
from pathlib import Path
from string import Template

from tensorproof.conformance.reports import display, terminal
from tensorproof.conformance.reports.display import Json
from tensorproof.conformance.reports.page.model import model_of
from tensorproof.text import printable

_STYLES = ("page.css", "matrix.css")
# They are joined into one script, in which each uses only those before it.
_SCRIPTS = ("elements.js", "cells.js", "details.js", "grid.js", "filters.js", "page.js")


def report_as_html(report: Json) -> str:
    style, script = _joined(*_STYLES), '"use strict";\n' + _joined(*_SCRIPTS)
    data = json.dumps(_printable(model_of(report)), separators=(",", ":"), allow_nan=False)
    texts = {
        "subject": display.subject_of(report),
        "verdict": display.verdict(report),
        "plain": "\n".join(line.plain for line in terminal.render(report)),
    }
    return Template(_joined("page.html")).substitute(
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


def _joined(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in names)


def _printable(value: object) -> object:
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return printable(value) if isinstance(value, str) else value

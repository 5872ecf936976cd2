"""Print a library's page of docs/prove/audits from the JSON of its audit.

python checks/audit_page.py torch.json "the hardware, in words" > docs/prove/audits/torch.md
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorproof.conformance.audit.libraries import ADAPTERS
from tensorproof.conformance.audit.titles import ONLY_COMPILED

HEADINGS = {
    "crash": "Crashes",
    "wrong": "Wrong",
    "missing": "Missing",
    "differs": "Differs",
    "not-run": "Not run",
}


def table(status: str, findings: list[dict[str, Any]]) -> Iterator[str]:
    columns = {"crash": ["Case"], "wrong": ["Case", "Got", "Wanted"]}.get(status, ["Reason"])
    yield f"| Finding | Cells | {' | '.join(columns)} |"
    yield "|---" * (2 + len(columns)) + "|"
    for finding in findings:
        example = finding["example"]
        facts = {"Case": f"`{example['case']}`", "Reason": finding["reason"]}
        facts |= {"Got": example["got"], "Wanted": example["wanted"]}
        shown = " | ".join(facts[column] for column in columns)
        yield f"| {finding['cause']} | {len(finding['cells']):,} | {shown} |"


def sections(findings: list[dict[str, Any]], level: str) -> Iterator[str]:
    for status, heading in HEADINGS.items():
        if chosen := [finding for finding in findings if finding["status"] == status]:
            yield f"\n{level} {heading}\n"
            yield from table(status, chosen)


def page(report: dict[str, Any], hardware: str) -> Iterator[str]:
    library, facts, summary = report["library"], report["environment"], report["summary"]
    versions = {name: facts[name] for name in (library, "numpy", "ml_dtypes", "python")}
    counts = ", ".join(f"{summary[s]:,} `{s}`" for s in ("pass", *HEADINGS) if summary[s])
    command = f"tensorproof audit {library} --device {report['device']}"
    yield f"# Findings for {ADAPTERS[library].title}\n"
    yield f"```sh\n{command} --scripts findings/\n{command} --case CASE\n```\n"
    yield "| | |\n|---|---|"
    yield f"| Versions | {', '.join(f'{name} {number}' for name, number in versions.items())} |"
    yield f"| Hardware | {hardware} |"
    if "sample" in facts:
        yield f"| Sample | {facts['sample']} |"
    yield f"| Cells | {counts}, in {summary['seconds']:.0f} s |\n"
    yield "[Auditing a library](../audits.md) explains the statuses. Got and wanted are those of"
    yield "the finding's script: the case after shrinking. A cell may have several findings."
    if not ADAPTERS[library].compiler:
        yield from sections(report["findings"], "##")
        return
    own = [finding for finding in report["findings"] if finding["cause"].endswith(ONLY_COMPILED)]
    yield "\n## Only when compiled\n\nIn eager mode the same cases do not fail in this way."
    yield from sections([f | {"cause": f["cause"].removesuffix(ONLY_COMPILED)} for f in own], "###")
    yield "\n## In eager mode too"
    yield from sections([finding for finding in report["findings"] if finding not in own], "###")


if __name__ == "__main__":
    print(*page(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]), sep="\n")

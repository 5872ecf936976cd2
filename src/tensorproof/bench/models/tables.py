"""The reports of a model and of a training step as terminal tables."""

from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tensorproof.bench import tables
from tensorproof.bench.report import Report
from tensorproof.bench.timing import duration


def _rows_table(title: str, report: Report, figure: Callable[[Report], str]) -> Table:
    table = tables.new_table(title, ["work", "side"], ["", "ratio", "of ceiling"])
    for record in report["rows"]:
        work, share = record["phase"], record.get("ceiling_share")
        if work.endswith("prefill"):
            work = f"prefill of {record['prompt_tokens']} tokens"
        elif work.endswith("decode"):
            work = f"decode of {report['decode_tokens']} tokens after {record['prompt_tokens']}"
        table.add_row(work, "ours", figure(record["ours"]), "", f"{share:.0%}" if share else "")
        for name, timing in record["peers"].items():
            table.add_row("", name, figure(timing), tables.ratio_text(timing["ratio"]))
    return table


def render_decoding(report: Report) -> Iterator[RenderableType]:
    def rate(timing: Report) -> str:
        return f"{timing['tokens_per_second']:.1f}" + tables.spread_text(timing).ljust(5)

    yield from tables.heading(report | {"peer": None})
    for side in report["sides"][1:]:
        facts = (f"{key.replace('_', ' ')} {v}" for key, v in side.items() if isinstance(v, str))
        yield Text(f"Peer {side['name']}: {', '.join(list(facts)[1:])}")
    yield Text(f"Model {report['model']}: {report['dtype']} weights, compute {report['compute']}")
    yield from ("", _rows_table("Tokens a second", report, rate))

    table = tables.new_table("Each side", ["side"], ["cold first token", "peak memory", "KL"])
    for side in report["sides"]:
        table.add_row(
            side["name"],
            duration(side["first_token"]),
            f"{side['peak_memory'] / 1e6:,.0f} MB",
            "reference" if side["kl"] is None else f"{side['kl']:.1e}",
        )
    megabytes = report["decode_bytes_per_token"] / 1e6
    yield from ("", table, Text(f"Our decoding reads {megabytes:.0f} MB a token."))
    yield from map(Text, report["notes"])


def render_training(report: Report) -> Iterator[RenderableType]:
    yield from tables.heading(report)
    yield from ("", _rows_table(f"Training in {report['dtype']}", report, tables.timing_text))

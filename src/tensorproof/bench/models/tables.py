"""The reports of a model and of a training step as terminal tables."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tensorproof.bench import tables
from tensorproof.bench.models.sides import EXACT
from tensorproof.bench.report import Report
from tensorproof.bench.timing import duration


def _share(record: Report) -> str:
    return f"{share:.0%}" if (share := record.get("ceiling_share")) else ""


def _work(record: Report) -> str:
    length = record["prompt_tokens"]
    if record["phase"].endswith("prefill"):
        return f"prefill of {length} tokens"
    batch = f"{record['batch']} x " if record["batch"] > 1 else ""
    return f"decode of {batch}{record['decode_tokens']} tokens after {length}"


def _rate(timing: Report) -> str:
    return f"{timing['tokens_per_second']:.1f}" + tables.spread_text(timing).ljust(5)


def _rates_table(report: Report) -> Table:
    table = tables.new_table("Tokens a second", ["work", "side"], ["", "ratio", "of ceiling"])
    for record in report["rows"]:
        table.add_row(_work(record), "ours", _rate(record["ours"]), "", _share(record))
        if record["exact"]:
            table.add_row("", EXACT, _rate(record["exact"]))
        for name, timing in record["peers"].items():
            table.add_row("", Text(name), _rate(timing), tables.ratio_text(timing["ratio"]))
    return table


def _best_table(report: Report) -> Table:
    with_exact = any(record["exact"] for record in report["rows"])
    sides = [f"ours, {report['compute']}", EXACT] if with_exact else ["ours"]
    table = tables.new_table("Speed as a multiple of the fastest peer's", ["work", "peer"], sides)
    for record in report["rows"]:
        ratios = [side["best_ratio"] for side in (record, record["exact"]) if side]
        if record["best_peer"]:
            table.add_row(_work(record), Text(record["best_peer"]), *map(tables.ratio_text, ratios))
    return table


def _sides_table(report: Report) -> Table:
    headers = ["cold first token", "peak memory", "over weights + cache", "KL"]
    table = tables.new_table("Each side", ["side"], headers)
    for side in report["sides"]:
        first_token, peak = side["first_token"], side["peak_memory"]
        table.add_row(
            side["name"],
            duration(first_token) if first_token else "",
            f"{peak / 1e6:,.0f} MB" if peak else "",
            f"{side['peak_memory_ratio']:.2f}x" if peak else "",
            "reference" if side["kl"] is None else f"{side['kl']:.1e}",
        )
    return table


def render_decoding(report: Report) -> Iterator[RenderableType]:
    yield from tables.heading(report | {"peer": None})
    for side in (*report["sides"], *report["programs"]):
        facts = [f"{key.replace('_', ' ')} {v}" for key, v in side.items() if isinstance(v, str)]
        if facts[1:]:
            yield Text(f"Peer {side['name']}: {', '.join(facts[1:])}")
    yield Text(f"Model {report['model']}: {report['dtype']} weights, compute {report['compute']}")
    for table in (_rates_table(report), _best_table(report), _sides_table(report)):
        if table.rows:
            yield from ("", table)
    if ratio := report["first_token_over_llama_cpp"]:
        yield Text(f"Our first token takes {ratio:.2f}x llama.cpp's time.")
    if ratio := report["sides"][0].get("long_peak_memory_ratio"):
        yield Text(f"After the long rows our peak memory is {ratio:.2f}x the weights and cache.")
    weights, cache, read = (
        f"{report[key] / 1e6:,.0f} MB"
        for key in ("weight_bytes", "cache_bytes", "decode_bytes_per_token")
    )
    yield Text(f"The weights take {weights} and our cache {cache}. We read {read} a token.")
    yield from map(Text, report["notes"])


def render_training(report: Report) -> Iterator[RenderableType]:
    yield from tables.heading(report)
    title = f"Training in {report['dtype']}"
    table = tables.new_table(title, ["work", "side"], ["", "ratio", "of ceiling"])
    for record in report["rows"]:
        own = tables.timing_text(record["ours"])
        table.add_row(record["phase"], "ours", own, "", _share(record))
        for name, timing in record["peers"].items():
            table.add_row("", name, tables.timing_text(timing), tables.ratio_text(timing["ratio"]))
    yield from ("", table)
    yield from tables.slow_product_lines(report, "these ratios")
    yield from map(Text, report["notes"])

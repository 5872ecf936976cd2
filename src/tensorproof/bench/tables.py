"""What the benchmarks' terminal tables share."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from tensorproof.bench.report import Report
from tensorproof.bench.timing import duration

CEILING_LABELS = {
    "read_bytes": "memory {:.1f} GB/s",
    "cache_read_bytes": "cache {:.1f} GB/s",
    "copy_bytes": "copy {:.1f} GB/s",
    "float32_flops": "compute {:.0f} GFLOP/s",
    "float64_flops": "float64 compute {:.0f} GFLOP/s",
    "float16_flops": "16-bit compute {:.0f} GFLOP/s",
    "bfloat16_flops": "bfloat16 compute {:.0f} GFLOP/s",
    "int8_ops": "int8 compute {:.0f} GOP/s",
}
PEER_NAMES = {"peer": "PyTorch", "bare": "bare MLX"}


def spread_text(timing: Report) -> str:
    """Half the interquartile range: about how far a sample lies from the median."""
    return "" if timing["spread"] is None else f" ~{timing['spread'] / 2:.0%}"


def timing_text(timing: Report | None) -> str:
    return duration(timing["median"]) + spread_text(timing).ljust(5) if timing else ""


def ratio_text(ratio: float | None) -> Text:
    if ratio is None:
        return Text()
    return Text(
        f"{ratio:.{2 if ratio >= 0.01 else 4}f}x", style="green" if ratio >= 1 else "bold red"
    )


def new_table(title: str, left: Sequence[str], right: Sequence[str]) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
    )
    for header in left:
        table.add_column(header, overflow="fold")
    for header in right:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _facts(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in facts.items())


def heading(report: Report) -> Iterator[RenderableType]:
    yield Text(f"Device {report['device']}: {_facts(report['environment'])}")
    for peer in filter(None, map(report.get, PEER_NAMES)):
        yield Text(f"Peer {peer['name']}: {_facts({k: peer[k] for k in peer if k != 'name'})}")
    if ceilings := report["ceilings"]:
        labels = [(name, label) for name, label in CEILING_LABELS.items() if name in ceilings]
        rates = (label.format(ceilings[name] / 1e9) for name, label in labels)
        yield Text(f"Ceilings: {', '.join(rates)}")
    for name, raised in report.get("ceilings_raised", {}).items():
        probed = CEILING_LABELS[name].format(raised["from"] / 1e9)
        yield Text(f"Raised from {probed}, which was beaten by {raised['by']}")


def slow_product_lines(report: Report, flattered: str) -> Iterator[Text]:
    for dtype, share in report.get("slow_peer_products", {}).items():
        yield Text(
            f"PyTorch's {dtype} products reach only {share:.0%} of the compute ceiling on this "
            f"processor, which flatters {flattered}."
        )

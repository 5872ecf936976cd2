"""A profile as text."""

from collections.abc import Sequence

from tensorproof.kernels.profiling import ceilings
from tensorproof.kernels.profiling.rows import ProfileRow
from tensorproof.text import printable

_HEADINGS = ("Time", "Share", "Calls", "Each", "Kernel", "Bytes", "GB/s", "GFLOP/s", "Ceiling")


def _scaled(amount: float, units: Sequence[str]) -> str:
    """To three digits, in units that are each a thousand of the one before."""
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{_digits(amount)} {units[-1]}"


def _digits(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 99.95 else f"{amount:.{1 if amount >= 9.995 else 2}f}"


def _time(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def _summary(name: str, seconds: float, wall: float) -> list[str]:
    return [name, _time(seconds), f"{seconds / wall:.1%}"]


def _cells(row: ProfileRow, name: str, wall: float) -> list[str]:
    def rate(amount: int) -> str:
        return _digits(amount / row.kernel_seconds / 1e9) if amount and row.kernel_seconds else ""

    return [
        *_summary(printable(name), row.seconds, wall),
        f"{row.calls:,}" if row.calls else "",
        _time(row.seconds / row.calls) if row.calls else "",
        f"{row.kernel_seconds / row.seconds:.0%}" if row.device and row.seconds else "",
        _scaled(row.bytes, ("B", "kB", "MB", "GB", "TB")) if row.bytes else "",
        rate(row.bytes),
        rate(row.flops),
        "" if row.ceiling_share is None else f"{row.ceiling_share:.0%}",
    ]


def _ceilings_of(device: str, rows: Sequence[ProfileRow]) -> str:
    known = [row for row in rows if row.device == device and row.ceiling_share is not None]
    if not known:
        return ""
    line = f"Ceilings on {device}: memory {_digits((ceilings.bandwidth(device) or 0) / 1e9)} GB/s"
    if any(row.flops for row in known):
        line += f", float32 {_digits((ceilings.product_rate(device, False) or 0) / 1e9)} GFLOP/s"
    is_above = any(round(row.ceiling_share or 0, 2) > 1 for row in known)
    return line + "." + " Data in a cache can pass 100%." * is_above


def table_of(rows: Sequence[ProfileRow], title: str, limit: int | None) -> str:
    ops = [row for row in rows if row.device]
    devices = list(dict.fromkeys(row.device for row in ops if row.device))
    shown, rest = ops[:limit], ops[len(ops[:limit]) :]
    wall = sum(row.seconds for row in rows)
    lines = [[title, *_HEADINGS]]
    for row in shown:
        lines.append(_cells(row, row.name + f" on {row.device}" * (len(devices) > 1), wall))
    if rest:
        lines.append(_summary(f"{len(rest):,} more", sum(row.seconds for row in rest), wall))
    lines += [_cells(row, row.name, wall) for row in rows if not row.device]
    lines.append(_summary("Wall time", wall, wall))

    widths = [max(len(line[i]) for line in lines if i < len(line)) for i in range(len(lines[0]))]
    texts = [
        "  ".join(
            cell.rjust(widths[i]) if i else cell.ljust(widths[0]) for i, cell in enumerate(line)
        ).rstrip()
        for line in lines
    ]
    notes = [_ceilings_of(device, ops) for device in devices] or ["No op ran in this thread."]
    return "\n".join([*texts, *filter(None, notes)])

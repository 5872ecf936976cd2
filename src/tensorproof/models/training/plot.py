"""A run's losses as a picture."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from tensorproof.extras import install_hint
from tensorproof.files import replacing
from tensorproof.models.training.store import Record, Store
from tensorproof.pictures import has_mark, mark_of

PLOT_FILE = "loss.png"


def is_loss_plot(path: Path) -> bool:
    with path.open("rb") as file:
        return has_mark(file.read(1024), "losses")


def try_plot(store: Store) -> str | None:
    """Gives why there is none. The run has succeeded, whatever becomes of its picture."""
    path = store.path / PLOT_FILE
    if find_spec("matplotlib") is None:
        return f"it needs matplotlib; {install_hint('plot')}"
    try:
        if path.exists() and not is_loss_plot(path):
            return f"{path} lacks our mark, and so stays; remove it, and `resume=True`"
        with replacing(path) as draft:
            draw_losses(store.records(), draft)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def draw_losses(records: Iterable[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, dict[int, float]] = {"loss": {}, "held_out_loss": {}}
    for record in records:
        for key in curves.keys() & record.keys():
            curves[key][record["step"]] = record[key]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss (nats per token)")
    styles = ({"label": "Training", "linewidth": 0.7}, {"label": "Held out", "marker": "o"})
    for curve, style in zip(curves.values(), styles, strict=True):
        if curve:
            axes.plot(list(curve), list(curve.values()), **style)  # type: ignore[arg-type]
    axes.grid(alpha=0.3)
    if any(curves.values()):
        axes.legend()
    figure.savefig(path, dpi=120, metadata=mark_of("losses"))

"""What `train` and `finetune` tell their caller, on the way and at the end."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self


def losses_in(record: Mapping[str, float]) -> str:
    names = {"loss": "loss", "held_out_loss": "held-out loss"}
    return ", ".join(f"{name} {record[key]:.4f}" for key, name in names.items() if key in record)


@dataclass(frozen=True)
class TrainingProgress:
    """After `step` of `steps`. Step 0 has only the held-out loss, which others have when due."""

    step: int
    steps: int
    loss: float | None
    held_out_loss: float | None
    lr: float | None
    gradient_norm: float | None  # before clipping

    @classmethod
    def of(cls, record: Mapping[str, float], steps: int) -> Self:
        figures = map(record.get, ("loss", "held_out_loss", "rate", "gradient_norm"))
        return cls(int(record["step"]), steps, *figures)


@dataclass(frozen=True)
class TrainingResult:
    """A run as its folder holds it.

    Attributes:
        folder: The model or the adapter, which `load` opens.
        steps: All that the run has taken, those before a resumption included.
        record: The last line of its log.
        seconds: The time of this call's steps.
        notes: What of the file was not learnt as it stands there.
        rank: This process's, under an MPI launcher. Rank 0 wrote the folder.
    """

    folder: Path
    steps: int
    record: Mapping[str, float]
    device: str
    seconds: float
    notes: tuple[str, ...]
    rank: int

    @property
    def loss(self) -> float | None:
        """That of the last step's batches, in nats a token."""
        return self.record.get("loss")

    @property
    def held_out_loss(self) -> float | None:
        """None if nothing was held out, or the run stopped between two evaluations."""
        return self.record.get("held_out_loss")

    def __str__(self) -> str:
        figures = losses_in(self.record)
        return f"{self.folder}: {self.steps} steps" + f", {figures}" * bool(figures)


class TrainingInterrupted(KeyboardInterrupt):
    """The signal `signal` stopped a run, whose folder has every step that was taken."""

    def __init__(self, result: TrainingResult, signal: int) -> None:
        super().__init__(result, signal)
        self.result, self.signal = result, signal

    def __str__(self) -> str:
        return f"Stopped and saved after step {self.result.steps}; go on with `resume=True`."

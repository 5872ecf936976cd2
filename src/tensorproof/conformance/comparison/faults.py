"""An op at fault, as a user sees it."""

import os
import shlex
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tensorproof import kernels as tp
from tensorproof.conformance.comparison.places import Source, source_of
from tensorproof.conformance.comparison.script import OPERANDS_FILE, script_for
from tensorproof.conformance.matrix.actual import Element, Fault
from tensorproof.files import new_folder
from tensorproof.serialization.trees import save

_SCRIPT_FILE = "reproduce.py"
_OPERANDS_SHOWN = 8


def _conform_command(device: str, op: str) -> str:
    return f"tensorproof conform --device {shlex.quote(device)} --op {op}"


def suspect_text(device: str, op: str, ratio: float) -> str:
    return (
        f"Suspect: {op} on {device} meets its worst-case bound, but has {ratio:.3g} times the "
        "usual error.\n  Lost precision or a lost term does that, and so can a long running total. "
        f"Run `{_conform_command(device, op)}`."
    )


@dataclass(frozen=True, repr=False)
class OpFault:
    """The first op on a device to break its bound, to raise, or to have no kernel."""

    device: str
    op: str
    status: str
    """One of "wrong", "raised" and "missing"."""
    reason: str
    error_ratio: float
    worst: Element | None
    kernel: str | None
    inside: tuple[str, ...]
    """The composites in whose bodies it ran, outermost first."""
    layers: tuple[str, ...]
    source: Source | None
    error: Exception | None
    _fault: Fault = field(compare=False)

    @classmethod
    def of(cls, fault: Fault) -> "OpFault":
        ruling = fault.ruling
        frames = (Source(f.filename, f.lineno or 0, f.name) for f in reversed(fault.stack))
        return cls(
            fault.call.output.device,
            fault.op,
            ruling.status,
            ruling.reason,
            ruling.error_ratio,
            ruling.worst,
            fault.kernel,
            fault.inside,
            fault.layers,
            source_of(frames),
            fault.error,
            fault,
        )

    @property
    def arguments(self) -> dict[str, object]:
        """By parameter, with a NumPy array for each tensor. Empty if no kernel got them."""
        return dict(self._fault.named or {})

    @property
    def operands(self) -> list[str]:
        """The name, dtype and shape of each, and its strides unless it is dense."""
        call = self._fault.call
        return [
            f"`{name}` {spec}" + f" with strides {list(spec.strides)}" * (not spec.is_dense)
            for name, spec in zip(call.names, call.operands, strict=True)
        ]

    @property
    def command(self) -> str:
        """Runs the matrix's cells for this op, dtype and device."""
        dtype = self._fault.call.dtype
        return f"{_conform_command(self.device, self.op)} --dtype {dtype}"

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the op's operands and a script that runs it on them. Returns the script's path.

        The folder must be new or empty.
        """
        call, named = self._fault.call, self._fault.named
        if named is None:
            raise ValueError(f"save: no kernel of {self.op} got any operands; run `{self.command}`")
        peer = "cpu" if self.device == "numpy" else "numpy"
        script, bases = script_for(call, named, (self.device, peer))
        path = Path(folder).expanduser()
        with new_folder(path) as draft:
            tensors = {name: tp.asarray(x, device="numpy") for name, x in bases.items()}
            save(draft / OPERANDS_FILE, tensors)
            (draft / _SCRIPT_FILE).write_text(script)
        return path / _SCRIPT_FILE

    @property
    def headline(self) -> str:
        verb = {"wrong": "breaks its bound", "raised": "raises", "missing": "has no kernel"}
        broken = "breaks its contract" if self.status == "wrong" and not self.worst else None
        return f"{self.op} {broken or verb[self.status]} on {self.device}"

    def __repr__(self) -> str:
        return "\n".join([f"{self.headline}.", *self.details(), *self._how_to_save()])

    def _how_to_save(self) -> list[str]:
        hint = "or, on these operands, by the script that .fault.save(folder) writes"
        return [f"  {'':<10} {hint}"] * bool(self._fault.named)

    def details(self) -> list[str]:
        """The lines under the headline."""
        call, operands = self._fault.call, self.operands
        shown = ", ".join(operands[:_OPERANDS_SHOWN]) + ", ..." * (len(operands) > _OPERANDS_SHOWN)
        rows = {
            "layer": " > ".join(self.layers),
            "line": str(self.source or ""),
            "inside": " > ".join(self.inside),
            "call": f"{self.op}({shown}) -> {', '.join(map(str, call.outputs))}",
            "kernel": self.kernel,
            "problem": self.reason,
            "raised at": self._raised_at(),
            "worst": self._worst_text(),
            "reproduce": self.command,
        }
        return [f"  {label:<10} {text}" for label, text in rows.items() if text]

    def _raised_at(self) -> str | None:
        if self.status != "raised" or self.error is None:
            return None
        last = traceback.extract_tb(self.error.__traceback__)[-1]
        return str(Source(last.filename, last.lineno or 0, last.name))

    def _worst_text(self) -> str | None:
        if (worst := self.worst) is None:
            return None
        digits = 17 if self._fault.call.outputs[worst.result].dtype is tp.float64 else 9
        got, wanted = (
            f"{x:.{digits}g}" if isinstance(x, float) else str(x) for x in (worst.got, worst.wanted)
        )
        text = f"at {list(worst.position)}, {got} for {wanted}"
        if worst.bound is None:
            return f"{text}, which must be exact"
        if not np.isfinite(self.error_ratio):
            return text
        return f"{text}: {self.error_ratio:.3g} times its bound of {worst.bound:.3g}"

"""`tensorproof trace`: find the layer at which a model overflows or goes wrong."""

from collections.abc import Sequence
from functools import partial
from math import isfinite
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from tensorproof.cli.common import (
    DeviceOption,
    JsonOption,
    UsageError,
    choose_device,
    out,
    write_json,
)
from tensorproof.cli.model_options import (
    AdapterOption,
    ComputeOption,
    DtypeOption,
    ModelArgument,
    PromptFileOption,
    PromptOption,
    load_model,
    read_prompt,
    usage_errors,
)
from tensorproof.kernels.devices import why_unusable
from tensorproof.kernels.dtypes import DType, as_dtype, largest_finite
from tensorproof.text import printable

if TYPE_CHECKING:
    from tensorproof.conformance.comparison.faults import OpFault
    from tensorproof.models.language_model import LanguageModel
    from tensorproof.models.tracing.comparison import Trace


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"


def _table(found: "Trace") -> Table:
    table = Table("Place", box=None, pad_edge=False)
    for heading in ("Largest", "float16 headroom", "Error"):
        table.add_column(heading, justify="right")
    for row in found.rows:
        error = "-" if row.error is None else f"{row.error:.1e}"
        table.add_row(
            row.place,
            _number(row.largest) if row.largest or not row.fault_op else "-",
            "-" if row.headroom is None else f"{_number(row.headroom)}x",
            "not finite" if row.fault_op else error,
        )
    return table


def _spoken(place: str) -> str:
    """block 5 attention scores is the attention scores of block 5."""
    if not place.startswith("block "):
        return f"the {place}"
    _, number, part = place.split(" ", 2)
    return f"the {part} of block {number}"


def _judge_ops(
    models: Sequence["LanguageModel"], ids: Sequence[int]
) -> tuple["OpFault | None", list[str]]:
    """The first op to break its bound in a plain pass of each model, or else words on suspects."""
    from tensorproof.conformance.comparison.faults import OpFault, suspect_text
    from tensorproof.conformance.matrix.actual import inspect
    from tensorproof.models.tracing.watcher import run_once

    suspects = []
    for model in models:
        found = inspect(partial(run_once, model, ids))
        if found.fault:
            return OpFault.of(found.fault), []
        suspects += [suspect_text(model.device, *suspect) for suspect in found.suspects.items()]
    return None, suspects


def _place_of(fault: "OpFault") -> str:
    from tensorproof.models.tracing.comparison import place_name

    return place_name(fault.layers)


def _fault_text(fault: "OpFault") -> str:
    headline = f"First fault: {fault.headline}, in {_spoken(_place_of(fault))}."
    return printable("\n".join([headline, *fault.details()]))


def _fault_figures(fault: "OpFault") -> dict[str, object]:
    return {
        "place": _place_of(fault),
        "device": fault.device,
        "op": fault.op,
        "inside": fault.inside,
        "kernel": fault.kernel,
        "reason": fault.reason,
        "error_ratio": fault.error_ratio if isfinite(fault.error_ratio) else None,
    }


def _overflow_line(found: "Trace", imitated: DType | None) -> str:
    if row := found.first_overflow:
        cause = f"{row.fault_op} gives NaN or inf"
        if row.fault_in_operands:
            cause = f"a weight that enters {row.fault_op} holds NaN or inf"
        elif imitated and row.largest > (limit := largest_finite(imitated)):
            cause = f"{_number(row.largest)} is past {imitated}'s limit of {_number(limit)}"
        return f"First overflow: {_spoken(row.place)}, where {cause}."
    if row := found.first_past_float16:
        reached = f"{_spoken(row.place)}, at {_number(row.largest)}"
        return f"Nothing overflows. An all-float16 run would, first in {reached}."
    row = max(found.rows, key=lambda row: row.largest)
    return f"Nothing overflows or passes float16's limit. Nearest to it: {_spoken(row.place)}."


def _divergence_line(
    found: "Trace", against: str, tolerance: float, fault: "OpFault | None"
) -> str:
    row = found.first_divergence(tolerance)
    if row is None:
        return f"Nothing diverges from {against} by more than {tolerance:g}."
    # An error may take several blocks to grow past the tolerance, and the last is not to blame.
    if fault and _place_of(fault) in [r.place for r in found.rows[: found.rows.index(row)]]:
        return f"After that fault, the run diverges from {against} by more than {tolerance:g}."
    how = "where a run is not finite" if row.error is None else f"by {row.error:.1e}"
    return f"First divergence from {against}: {_spoken(row.place)}, {how}."


def _figures(found: "Trace", tolerance: float) -> dict[str, object]:
    firsts = {
        "first_overflow": found.first_overflow,
        "first_past_float16": found.first_past_float16,
        "first_divergence": found.first_divergence(tolerance),
    }
    return {
        **{key: row and row.place for key, row in firsts.items()},
        "tolerance": tolerance,
        "kl": found.kl,
        "top_1_agreement": found.agreement,
        "places": [
            {
                "place": row.place,
                "largest": row.largest,
                "largest_op": row.largest_op,
                "float16_headroom": row.headroom,
                "error": row.error,
                "not_finite_op": row.fault_op,
            }
            for row in found.rows
        ],
    }


def trace(
    model: ModelArgument,
    prompt: PromptOption = None,
    prompt_file: PromptFileOption = None,
    imitate: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="Round every result to float16 or bfloat16, as other libraries do."
        ),
    ] = None,
    against: Annotated[
        str, typer.Option(metavar="D", help="The reference: float64, or another device.")
    ] = "float64",
    tolerance: Annotated[
        float, typer.Option(help="The relative error past which a place has diverged.")
    ] = 0.01,
    bounds: Annotated[
        bool, typer.Option(help="Also judge each op by its own bound, to name a flawed kernel.")
    ] = True,
    dtype: DtypeOption = None,
    compute: ComputeOption = None,
    adapter: AdapterOption = None,
    device: DeviceOption = "auto",
    json: JsonOption = None,
) -> None:
    """Show each layer's largest value and its error, and the first to be wrong or overflow."""
    from tensorproof.models.tracing import comparison

    with usage_errors():
        imitated = None if imitate is None else as_dtype(imitate)
    if imitated and not (imitated.is_float and imitated.itemsize == 2):
        raise UsageError(f"--imitate takes float16 or bfloat16, not {imitated}")
    if not 0 <= tolerance < float("inf"):
        raise UsageError(f"--tolerance must be a finite number, zero or more, not {tolerance}")
    against = "float64" if against.lower() in ("float64", "f64") else choose_device(against)
    if not (text := read_prompt(prompt, prompt_file)):
        raise UsageError("give the text to trace with --prompt or --prompt-file")

    subject = load_model(model, device, dtype or imitate, compute, adapter)
    ids = subject._traced_ids(text)
    if against != "float64":
        # "fastest" could mean another dtype on the other device.
        chosen = compute and subject.compute.name
        reference = load_model(model, against, dtype, chosen, adapter)._model
    else:
        # On the host and from the weights as stored, so that it shares no fault with the subject.
        host = "numpy" if why_unusable("cpu") else "cpu"
        is_same = subject.device == host and not (dtype or imitate)
        plain = subject if is_same else load_model(model, host, None, None, adapter)
        reference = plain._model.in_float64()
    judged = [subject._model] + [reference] * (against != "float64")
    fault, suspects = _judge_ops(judged, ids) if bounds else (None, [])
    if fault and fault.error:
        out.print(_fault_text(fault), soft_wrap=True)
    found = comparison.trace(subject._model, reference, ids, imitated)

    out.print(_table(found))
    out.print()
    if found.kl is not None:
        out.print(
            f"Against {against}: KL {found.kl:.1e}, and the same likeliest token at "
            f"{found.agreement:.1%} of {len(ids)} positions.",
            soft_wrap=True,
        )
    if fault:
        out.print(_fault_text(fault), soft_wrap=True)
    elif bounds:
        out.print(printable("\n".join(["No op breaks its bound.", *suspects])), soft_wrap=True)
    out.print(_divergence_line(found, against, tolerance, fault), soft_wrap=True)
    out.print(_overflow_line(found, imitated), soft_wrap=True)
    if json is not None:
        run: dict[str, object] = {
            "model": model,
            "device": subject.device,
            "tokens": len(ids),
            "against": against,
        }
        run["imitate"] = imitated and imitated.name
        run["first_fault"] = fault and _fault_figures(fault)
        write_json(json, {"format": 1, **run, **_figures(found, tolerance)})

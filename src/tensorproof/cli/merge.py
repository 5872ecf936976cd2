"""`tensorproof merge`: add a LoRA adapter to its base's weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorproof.cli.common import DeviceOption, UsageError, choose_device, err
from tensorproof.cli.model_options import DtypeOption, ModelArgument, usage_errors

if TYPE_CHECKING:
    from tensorproof.models.merging import Survival


def _warning(survival: "Survival") -> str:
    names = " and ".join(sorted(dtype.name for dtype in survival.dtypes))
    narrowest = min(dtype.itemsize for dtype in survival.dtypes)
    wider = {2: "merge with --dtype float32, or ", 4: "merge with --dtype float64, or "}
    return (
        f"Warning: rounding to {names} kept {survival.kept:.0%} of the adapter's update, with an "
        f"error of {survival.error:.0%} of its size. To keep it whole, "
        f"{wider.get(narrowest, '')}run the base with --adapter."
    )


def merge(
    model: ModelArgument,
    adapter: Annotated[str, typer.Argument(help="A LoRA adapter in PEFT's format.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the merged model.")],
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Add a LoRA adapter to its base's weights. Silent, unless rounding erases much of it."""
    from tensorproof.models import merging
    from tensorproof.models.loading import float_dtype
    from tensorproof.models.saving import require_vacant

    with usage_errors():
        chosen = float_dtype("--dtype", dtype)
    try:
        require_vacant(out := out.expanduser())
    except FileExistsError as error:
        raise UsageError(str(error)) from error
    survival = merging.merge(model, adapter, out, chosen, choose_device(device))
    if survival.is_poor:
        err.print(_warning(survival), soft_wrap=True)

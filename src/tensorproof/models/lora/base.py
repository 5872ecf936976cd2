"""Tells the base that an adapter was trained on from a twin of the same shapes.

The base may since have been quantized or converted, so no checksum of its matrices would do. But
every format keeps the norms' gains in floats, and further training moves them.
"""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.source import HUB_NAME, split_revision

_KEY = "tensorproof.base_gains"
_NORMS, _GAINS = 8, 64
_TUNED = re.compile(r"[-_](instruct|chat|it|base)\b")


def _gains(base: Checkpoint) -> NDArray[np.float32]:
    """Of a few norms throughout the model. By their names, which no change of our code reorders."""
    names = sorted(
        name
        for name, slot in base.tensors.items()
        if slot.parameter.ndim == 1 and name.endswith("weight")
    )
    chosen = dict.fromkeys(names[i * len(names) // _NORMS] for i in range(_NORMS) if names)
    read = (base.read(name, "numpy", tp.float32) for name in chosen)
    gains = [gain.numpy()[:_GAINS] for gain in read if isinstance(gain, tp.Tensor)]
    return np.concatenate([np.empty(0, np.float32), *gains])


def base_record(base: Checkpoint) -> dict[str, str]:
    """For the metadata of a new adapter's weights."""
    return {_KEY: json.dumps(_gains(base).tolist())}


def _differ_beyond_rounding(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> bool:
    # Two bfloat16 numbers are a step apart or more, and a rounding to 16 bits moves half a step.
    step = np.spacing(np.minimum(abs(ours), abs(theirs))) * 2**16
    return bool(np.any(abs(ours - theirs) > 0.75 * step + 2**-24))


def check_base(name: str, made_for: str, metadata: Mapping[str, str], base: Checkpoint) -> None:
    """Without a record there are only names, which may be two for one model, so it just warns."""
    if _KEY not in metadata:
        if _are_named_as_twins(made_for, base.name):
            logging.getLogger(__name__).warning(
                f"Warning: the adapter {name} was made for {made_for}, and not for {base.name}."
            )
        return
    try:
        recorded = np.array(json.loads(metadata[_KEY]), np.float32)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the adapter {name} has a damaged record of its base") from error
    gains = _gains(base)
    if recorded.shape != gains.shape or _differ_beyond_rounding(recorded, gains):
        raise ValueError(
            f"the adapter {name} was trained on {made_for}, with other weights than {base.name} "
            "has; to apply it all the same, set base_model_name_or_path to null in its config"
        )


def _are_named_as_twins(*names: str) -> bool:
    bare = [split_revision(name)[0] for name in names]
    if not all(HUB_NAME.fullmatch(name) and not Path(name).exists() for name in bare):
        return False
    first, second = (name.rpartition("/")[2].lower() for name in bare)
    return first != second and _TUNED.sub("", first) == _TUNED.sub("", second)

"""Batches of ids with an attention mask, which is 1 at a token and 0 at padding."""

from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.convert import TensorLike
from tensorproof.kernels.interchange import nested_array
from tensorproof.models.language_model import LanguageModel


def ids_on(device: str, ids: TensorLike) -> tp.Tensor:
    """Checked to be integers [batch, time]."""
    if isinstance(ids, list | tuple):
        try:
            nested_array([row for row in ids if not isinstance(row, tp.Tensor)])
        except ValueError as error:
            remedy = "pad the rows, and give an attention_mask"
            raise ValueError(f"ids: {error}; {remedy}") from None
    tensor = ids.to(device) if isinstance(ids, tp.Tensor) else tp.asarray(ids, device=device)
    if tensor.ndim != 2:
        raise ValueError(f"ids must have the shape [batch, time], not {list(tensor.shape)}")
    if not tensor.dtype.is_integer:
        raise TypeError(f"ids must be integers, not {tensor.dtype.name}")
    return tensor


def _check_shape(mask: tuple[int, ...], ids: tuple[int, ...]) -> None:
    if mask != ids:
        raise ValueError(
            f"attention_mask must have the shape of the ids, {list(ids)}, not {list(mask)}"
        )


def _read(mask: Any, shape: tuple[int, ...]) -> np.ndarray[Any, np.dtype[np.bool_]]:
    try:
        values = np.asarray(mask.tolist() if hasattr(mask, "tolist") else mask)
    except ValueError:
        raise ValueError("the rows of attention_mask must have one length") from None
    _check_shape(values.shape, shape)
    if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise ValueError("attention_mask must hold 1 at each token and 0 at padding, and no more")
    return values.astype(bool)


def without_padding(ids: Any, mask: object) -> Any:
    """Lists of ids, for one row or for several."""
    try:
        rows = np.asarray(ids.tolist() if hasattr(ids, "tolist") else ids)
    except ValueError:
        # Rows of several lengths, as a tokenizer gives them when it is not asked to pad.
        if isinstance(mask, list | tuple) and len(mask) == len(ids):
            return list(map(without_padding, ids, mask))
        rows = np.asarray(None)
    if rows.dtype.kind not in "iu" or rows.ndim not in (1, 2):
        raise ValueError("attention_mask is for prompts that are token ids, padded to one length")
    kept = _read(mask, rows.shape)
    if not (filled := kept.any(-1)).all():
        raise ValueError(f"row {filled.argmin()} of attention_mask has no token")
    if rows.ndim == 1:
        return rows[kept].tolist()
    return [row[own].tolist() for row, own in zip(rows, kept, strict=True)]


def padded_logits(model: LanguageModel, ids: tp.Tensor, mask: TensorLike) -> tp.Tensor:
    """At its tokens, each row has the logits that it has alone. At padding they are 0.

    Each row's tokens move to its start. There a causal model cannot see the padding, so no layer
    need know of it, whether it has positions, a window or a recurrent state.
    """
    if isinstance(mask, tp.Tensor) and not mask.dtype.is_float:  # not read, so it can be captured
        _check_shape(mask.shape, ids.shape)
        is_token = tp.cast(mask.to(ids.device), tp.bool)
    else:
        is_token = tp.asarray(_read(mask, ids.shape), device=ids.device)
    order = tp.argsort(tp.cast(~is_token, tp.int32))
    # Padding may be any number, such as -100.
    rows = tp.take_along_axis(tp.where(is_token, ids, 0), order)
    hidden = model.hidden(rows, lengths=tp.sum(tp.cast(is_token, tp.int32), 1))
    back = tp.broadcast_to(tp.argsort(order)[..., None], hidden.shape)
    return tp.where(is_token[..., None], model.logits(tp.take_along_axis(hidden, back, axis=1)), 0)

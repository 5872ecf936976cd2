"""Knowing again the frozen model on which a run was begun."""

import copy
import hashlib
import math
from typing import Any

import numpy as np

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.kernels.quantized_matrix import Quantized, dequantized, tensors_of
from tensorproof.kernels.regrouping import regrouped
from tensorproof.models.language_model import LanguageModel, logits_of
from tensorproof.models.training.checkpoint import Saved
from tensorproof.models.training.data import IGNORED, Batch, Corpus
from tensorproof.models.training.format_1 import format_1_name
from tensorproof.models.training.loop import SAMPLED_BATCHES
from tensorproof.models.training.loss import summed_loss
from tensorproof.models.training.store import Store
from tensorproof.serialization.reader import CHUNK_ELEMENTS

_PROBE_LOGITS = 8


def confirmed_base(name: str, model: LanguageModel, corpus: Corpus, store: Store) -> dict[str, Any]:
    """The settings by which a run knows its base. A resumed run must have been begun on it."""
    found: dict[str, Any] = {"base": fingerprint(model), "base_logits": probe(model)}
    if (saved := store.saved) is None:
        return found
    refusal = f"the run in {store.path} was begun on other weights or another config than {name}"
    if saved.format == 1:
        if saved.settings.get("base") != _sampled_fingerprint(model):
            raise ValueError(refusal)
        if not _has_logged_loss(model, corpus, store, saved):
            raise ValueError(f"{refusal}, which does not give the first loss in its log")
        return found
    kept = {key: saved.settings.get(key) for key in found}
    if kept["base"] != found["base"] or not are_alike(
        kept["base_logits"] or [], found["base_logits"]
    ):
        raise ValueError(refusal)
    return kept


def fingerprint(model: LanguageModel) -> str:
    """Of every weight, as float32, and so alike on any device and in any dtype."""
    digest = hashlib.sha256()
    for name, parameter in sorted(model.module.named_parameters(), key=lambda pair: pair[0]):
        digest.update(name.encode())
        stored = parameter._stored()
        # Some devices hold GGUF's blocks regrouped, and there is no way back from that.
        for whole in tensors_of(regrouped(stored) if isinstance(stored, Quantized) else stored):
            tensor = whole if whole.ndim else whole[None]
            step = max(1, CHUNK_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
            for start in range(0, tensor.shape[0], step):
                rows = tensor[start : start + step]
                digest.update(
                    (tp.cast(rows, tp.float32) if rows.dtype.is_float else rows).numpy().data
                )
    return digest.hexdigest()


def probe(model: LanguageModel) -> list[float]:
    """A few logits in float64. They show any option that matters, however a config spells it."""
    ids = model.probe_ids()
    logits = logits_of(
        model.in_float64().module, tp.asarray([ids], device=model.device), last_only=True
    )
    return [x if math.isfinite(x) else 0.0 for x in logits[0, 0, :_PROBE_LOGITS].tolist()]


def are_alike(first: list[float], second: list[float]) -> bool:
    """But for a config's numbers that a format has rounded to float32."""
    tolerance = 1e-6 * max(map(abs, second))
    return len(first) == len(second) and bool(np.allclose(first, second, 0, tolerance))


def _sampled_fingerprint(model: LanguageModel) -> str | None:
    """Format 1's, of one matrix alone: the last block's attention output."""
    named = model.module.named_parameters()
    found = [p for name, p in named if (format_1_name(name) or "").endswith("attention_out.weight")]
    if not found:
        return None
    rows = tp.cast(dequantized(found[-1]._stored(), tp.float32), tp.float32)
    return hashlib.sha256(rows.numpy().tobytes()).hexdigest()


def _has_logged_loss(model: LanguageModel, corpus: Corpus, store: Store, saved: Saved) -> bool:
    """A new adapter changes nothing, so a run's first loss is its base's. True if none is known."""
    first = _first_loss(corpus, store, saved)
    if first is None:
        return True
    batches, logged = first
    last = as_dtype(saved.settings.get("compute", "float32"))
    tolerance = 1e-3 if last.itemsize == 2 else 2e-5  # for another device's rounding
    # The run may have begun in another precision than it last had.
    trial = LanguageModel(copy.deepcopy(model.module), model.vocab_size, model.context)
    for compute in dict.fromkeys((last, tp.float32, tp.bfloat16, tp.float16)):
        nn.mixed_precision(trial.module, compute if compute.itemsize == 2 else None)
        total = 0.0
        for batch in batches:
            ids, targets = (tp.asarray(part, device=model.device) for part in batch)
            total += summed_loss(trial, ids, targets, IGNORED).item()
        loss = total / sum(batch.tokens for batch in batches)
        if math.isclose(loss, logged, rel_tol=tolerance, abs_tol=tolerance):
            return True
    return False


def _first_loss(corpus: Corpus, store: Store, saved: Saved) -> tuple[list[Batch], float] | None:
    """A loss from before the first update and its batches, unless --batch has changed since."""
    if corpus.fingerprint() != saved.data:  # which the run refuses in its own words
        return None
    rows = saved.hyper.batch
    for record in store.records():
        if record["step"] == 0:
            batches, kind = corpus.held_out.spread(SAMPLED_BATCHES * rows, rows), "held_out_"
        elif record["step"] == 1:
            batches, kind = corpus.training.for_step(saved.hyper, 0), ""
        else:
            break
        if record.get(f"{kind}tokens") == sum(batch.tokens for batch in batches) > 0:
            return batches, record[f"{kind}loss"]
    return None

"""Knowing again the frozen model on which a run was begun."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from tensorproof import kernels as tp
from tensorproof.kernels.dtypes import as_dtype
from tensorproof.models import weights
from tensorproof.models.config import Config, Rotary
from tensorproof.models.gpt import GPT
from tensorproof.models.training.checkpoint import Saved
from tensorproof.models.training.data import IGNORED, Batch, Corpus
from tensorproof.models.training.loop import SAMPLED_BATCHES
from tensorproof.models.training.loss import summed_loss
from tensorproof.models.training.store import Store
from tensorproof.serialization.reader import CHUNK_ELEMENTS


def confirmed_base(name: str, gpt: GPT, corpus: Corpus, store: Store) -> str:
    """The fingerprint to keep as the setting `base`. A resumed run must have been begun on it."""
    found, saved = fingerprint(gpt), store.saved
    if saved is None:
        return found
    refusal = f"the run in {store.path} was begun on other weights or another config than {name}"
    if saved.settings.get("base") != (_sampled_fingerprint(gpt) if saved.format == 1 else found):
        raise ValueError(refusal)
    if saved.format == 1 and not _has_logged_loss(gpt, corpus, store, saved):
        raise ValueError(f"{refusal}, which does not give the first loss in its log")
    return found


def fingerprint(gpt: GPT) -> str:
    """Of every weight and the config, as float32, and so alike on any device and in any dtype."""
    digest = hashlib.sha256(repr(dict(_mathematics(gpt.config))).encode())
    for name in sorted(gpt.parameters):
        digest.update(name.encode())
        for tensor in weights.tensors_of(gpt.parameters[name]):
            step = max(1, CHUNK_ELEMENTS // math.prod(tensor.shape[1:]))
            for start in range(0, tensor.shape[0], step):
                rows = tensor[start : start + step]
                rows = weights.as_dtype(rows, tp.float32) if rows.dtype.is_float else rows
                digest.update(np.ascontiguousarray(rows.numpy()).data)
    return digest.hexdigest()


def _mathematics(config: Config) -> Iterator[tuple[str, object]]:
    """Defaults are left out, so that a new option changes no stored fingerprint."""
    for field in sorted(fields(config), key=lambda field: field.name):
        value = getattr(config, field.name)
        if isinstance(value, float):
            if np.float32(value) != np.float32(field.default):  # type: ignore[arg-type]
                yield field.name, float(np.float32(value))
        elif isinstance(value, Rotary):  # whose last bits depend on the C library
            yield field.name, np.array(value.frequencies, np.float32).tolist()
        elif value != field.default and field.name != "context":  # which only limits
            yield field.name, sorted(value) if isinstance(value, frozenset) else value


def _sampled_fingerprint(gpt: GPT) -> str:
    """Format 1's, of one matrix alone."""
    weight = gpt.parameters[f"blocks.{gpt.config.layers - 1}.attention_out.weight"]
    rows = weights.rows(weight, tp.arange(gpt.config.width, device=gpt.device), tp.float32)
    return hashlib.sha256(rows.numpy().tobytes()).hexdigest()


def _has_logged_loss(gpt: GPT, corpus: Corpus, store: Store, saved: Saved) -> bool:
    """A new adapter changes nothing, so a run's first loss is its base's. True if none is known."""
    first = _first_loss(corpus, store, saved)
    if first is None:
        return True
    batches, logged = first
    last = as_dtype(saved.settings.get("compute", "float32"))
    tolerance = 1e-3 if last.itemsize == 2 else 2e-5  # for another device's rounding
    # The run may have begun in another precision than it last had.
    for compute in dict.fromkeys((last, tp.float32, tp.bfloat16, tp.float16)):
        compute = compute if compute.itemsize == 2 else gpt.dtype
        model = GPT(gpt.config, gpt.parameters, dtype=gpt.dtype, compute=compute)
        total = 0.0
        for batch in batches:
            ids, targets = (tp.asarray(part, device=gpt.device) for part in batch)
            total += summed_loss(model, model.hidden(ids), targets, IGNORED).item()
        loss = total / sum(batch.tokens for batch in batches)
        if math.isclose(loss, logged, rel_tol=tolerance, abs_tol=tolerance):
            return True
    return False


def _first_loss(corpus: Corpus, store: Store, saved: Saved) -> tuple[list[Batch], float] | None:
    """A loss from before the first update and its batches, unless --batch has changed since."""
    if corpus.fingerprint() != saved.data:  # which the run refuses in its own words
        return None
    rows = saved.recipe.batch
    for record in store.records():
        if record["step"] == 0:
            batches, kind = corpus.held_out.spread(SAMPLED_BATCHES * rows, rows), "held_out_"
        elif record["step"] == 1:
            batches, kind = corpus.training.for_step(saved.recipe, 0), ""
        else:
            break
        if record.get(f"{kind}tokens") == sum(batch.tokens for batch in batches) > 0:
            return batches, record[f"{kind}loss"]
    return None

"""microgpt's files, and the run that its author's seed gives on makemore's names."""

import json
import os
import random
import string
from pathlib import Path

import numpy as np
import pytest

from tensorproof.models import load
from tensorproof.models.training.data import Batch
from tensorproof.models.training.new_model import MICROGPT_DEFAULTS
from tensorproof.models.training.trainer import Trainer

GOLDEN_LOSSES = [3.3660, 3.4243, 3.1778, 2.6497]  # of steps 1, 2, 3 and 1000
# Enough of names.txt for three steps, which therefore need no file.
NAME_COUNT, FIRST_NAMES = 32033, ["yuheng", "diondre", "xavien"]


def public_data(name):
    if not (folder := os.environ.get("TENSORPROOF_DATA")):
        pytest.skip(f"TENSORPROOF_DATA must name a folder that holds {name}")
    return Path(folder, name)


def random_matrices(meta, generator, spread=0.08):
    width, tokens = meta["n_embd"], meta["vocab_size"]
    shapes = {
        "wte": (tokens, width),
        "wpe": (meta["block_size"], width),
        "lm_head": (tokens, width),
    }
    for layer in (f"layer{i}" for i in range(meta["n_layer"])):
        shapes |= {f"{layer}.attn_w{part}": (width, width) for part in "qkvo"}
        shapes |= {f"{layer}.mlp_fc1": (4 * width, width), f"{layer}.mlp_fc2": (width, 4 * width)}
    return {
        name: [[generator.gauss(0, spread) for _ in range(columns)] for _ in range(rows)]
        for name, (rows, columns) in shapes.items()
    }


def write_folder(folder, meta, weights):
    folder.mkdir(exist_ok=True)
    (folder / "meta.json").write_text(json.dumps(meta))
    (folder / "weights.json").write_text(json.dumps(weights))
    return folder


def golden_losses(folder, device, dtype, steps):
    """From float64 weights in JSON, with uint32 ids and targets."""
    generator, order = random.Random(42), list(range(NAME_COUNT))
    generator.shuffle(order)
    names = FIRST_NAMES
    if steps > len(names):
        in_file = public_data("names.txt").read_text().split()
        names = [in_file[place] for place in order]
    sizes = {"vocab_size": 27, "n_embd": 16, "n_head": 4, "n_layer": 1, "block_size": 16}
    meta = sizes | {"chars": list(string.ascii_lowercase)}
    model = load(write_folder(folder, meta, random_matrices(meta, generator)), device, dtype)
    trainer = Trainer(model._model, MICROGPT_DEFAULTS)
    rows = (np.array([[*model.encode(name), 26]], np.uint32) for name in names[:steps])
    return [trainer.step([Batch(row[:, :-1], row[:, 1:])]).loss for row in rows]

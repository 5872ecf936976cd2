"""A model and a corpus that train in milliseconds."""

import json
from shlex import split

import numpy as np
from safetensors.numpy import load_file, save_file

from tensorproof import kernels as tp
from tensorproof.models.config import Config
from tensorproof.models.training.data import Corpus
from tensorproof.models.training.hyperparameters import Recipe
from tensorproof.models.training.initial import new_gpt
from tensorproof.models.training.trainer import Trainer
from tensorproof.serialization.reader import metadata_of

CONFIG = Config(vocab_size=11, context=8, width=16, layers=2, heads=2, mlp_width=32)
CORPUS = Corpus.of_text((np.arange(600) ** 2 % 11).astype(np.uint8), CONFIG.context, 0.1)
TINY = split("--layers 1 --width 16 --heads 2 --context 32 --batch 4 --steps 4 --warmup 0")
TEXT = "".join(f"{n} squared is {n * n} , café\n" for n in range(40))
CHATS = [
    [
        {"role": "user", "content": f"{n} + {n}?"},
        {"role": "assistant", "content": f"It is {2 * n}."},
    ]
    for n in range(10)
]


def tiny_trainer(device="cpu", compute=tp.float32, config=CONFIG, **options):
    recipe = Recipe(**{"steps": 6, "batch": 4, "warmup": 2, "rate": 0.01} | options)
    return Trainer(new_gpt(config, device, compute=compute), recipe)


def take_steps(trainer, count, examples=CORPUS.training):
    return [
        trainer.step(examples.for_step(trainer.recipe, trainer.steps_taken)) for _ in range(count)
    ]


def weights_of(trainer):
    return {name: weight.numpy() for name, weight in trainer.parameters().items()}


def assert_same_weights(ours, theirs, atol=0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


def contents(folder, but=()):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in but}


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def as_format_1(folder, step=None, **settings):
    """Write the folder's checkpoint again as format 1, which had no checksum and no digests."""
    path, key = folder / "checkpoint.safetensors", "tensorproof.training"
    fields = json.loads(metadata_of(path)[key])
    del fields["files"]
    fields["settings"] |= settings
    fields |= {"format": 1, "step": step or fields["step"]}
    save_file(load_file(path), path, {key: json.dumps(fields)})

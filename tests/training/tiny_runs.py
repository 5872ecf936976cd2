"""A model and a corpus that train in milliseconds."""

import json
from dataclasses import replace
from functools import partial
from shlex import split

import numpy as np
from safetensors.numpy import load_file, save_file

from tensorproof import kernels as tp
from tensorproof.models.families import BUILT_IN
from tensorproof.models.families.family import Sizes, initialize_normal
from tensorproof.models.training.data import Corpus
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.models.training.new_model import NewModel
from tensorproof.models.training.trainer import Trainer
from tensorproof.serialization.reader import metadata_of

SIZES = Sizes(vocab_size=11, context=8, width=16, layers=2, heads=2, mlp_width=32)
CORPUS = Corpus.of_text((np.arange(600) ** 2 % 11).astype(np.uint8), SIZES.context, 0.1)
TINY = split("--layers 1 --width 16 --heads 2 --context 32 --batch 4 --steps 4 --warmup 0")
TEXT = "".join(f"{n} squared is {n * n} , café\n" for n in range(40))
CHATS = [
    [
        {"role": "user", "content": f"{n} + {n}?"},
        {"role": "assistant", "content": f"It is {2 * n}."},
    ]
    for n in range(10)
]


def tiny_gpt(device="cpu", compute=tp.float32, sizes=SIZES, std=0.02, **config):
    """A GPT-2 with its biases."""
    gpt2 = BUILT_IN["gpt2"]
    family = replace(
        gpt2,
        new_config=lambda sizes: (
            gpt2.new_config(sizes) | {"activation_function": "gelu_new"} | config
        ),
        initialize=partial(initialize_normal, std=std, residual=["c_proj"]),
    )
    return NewModel(family, sizes).build(device, compute=compute)


def tiny_trainer(device="cpu", compute=tp.float32, sizes=SIZES, **options):
    hyper = Hyperparameters(**{"steps": 6, "batch": 4, "warmup": 2, "rate": 0.01} | options)
    return Trainer(tiny_gpt(device, compute, sizes), hyper)


def take_steps(trainer, count, examples=CORPUS.training):
    return [
        trainer.step(examples.for_step(trainer.hyper, trainer.steps_taken)) for _ in range(count)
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

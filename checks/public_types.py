"""What a user's type checker is told of the public functions. mypy checks it, and nothing runs."""

from typing import assert_type

import numpy as np

import tensorproof as tp
from tensorproof import models, nn, optim

Tensors = dict[str, tp.Tensor]


def squared(x: tp.Tensor, weight: float) -> tp.Tensor:
    return tp.sum(x * x) * weight


def with_count(parameters: Tensors) -> tuple[tp.Tensor, int]:
    return tp.sum(parameters["w"]), len(parameters)


def transforms(x: tp.Tensor) -> None:
    assert_type(tp.value_and_grad(squared)(x, weight=2.0), tuple[tp.Tensor, tp.Tensor])
    assert_type(tp.value_and_grad(lambda y: tp.sum(y))(x), tuple[tp.Tensor, tp.Tensor])
    both = tp.value_and_grad(with_count, has_aux=True)({"w": x})
    assert_type(both, tuple[tuple[tp.Tensor, int], Tensors])
    assert_type(tp.vjp(squared, x, 2.0)[0], tp.Tensor)
    assert_type(tp.capture(squared)(x, 2.0), tp.Tensor)
    assert_type(tp.checkpoint(squared)(x, 2.0), tp.Tensor)
    assert_type(tp.checked()(squared)(x, 2.0), tp.Tensor)
    assert_type(tp.tree.map(tp.exp, {"w": x}), Tensors)


def modules(x: tp.Tensor) -> None:
    assert_type(nn.Linear(2, 3)(x), tp.Tensor)
    assert_type(tp.checkpoint(nn.RMSNorm(2))(x), tp.Tensor)


def training_step(model: nn.Module, x: tp.Tensor) -> None:
    loss, grads = nn.value_and_grad(model, squared)(x, 2.0)
    assert_type(loss, tp.Tensor)
    assert_type(optim.clip_grad_norm(grads, 1.0), tuple[Tensors, tp.Tensor])
    scaled = optim.GradScaler().value_and_grad(model, squared)
    assert_type(scaled(x, 2.0), tuple[tp.Tensor, Tensors])
    optim.AdamW(model, lr=optim.cosine_schedule(1e-3, 100))
    optim.AdamW(model, lr=lambda step: 1e-3 / (1 + step))


def data_going_in(model: models.Model, x: tp.Tensor) -> None:
    tp.asarray(1.5)
    tp.asarray([[1, 2]])
    tp.asarray(range(3))
    tp.asarray(np.zeros(2))
    tp.asarray(np.float32(1))
    tp.asarray([x, tp.Variable(x)])
    assert_type(x[0, ..., None, 1:, [2, 0]], tp.Tensor)
    assert_type(model([[1, 2]]), tp.Tensor)
    model.module.load_state_dict({"weight": np.zeros(2)})
    models.load("gpt2", dtype=tp.bfloat16, compute="int8")

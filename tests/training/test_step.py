import numpy as np
import pytest
from training.tiny_runs import (
    CORPUS,
    assert_same_weights,
    take_steps,
    tiny_gpt,
    tiny_trainer,
    weights_of,
)

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.models.training.data import IGNORED, Batch
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.models.training.trainer import FIRST_LOSS_SCALE, DivergedError, Trainer


def as_transformers_has_them(trainer):
    state = trainer.model.module.state_dict()
    return {name: state[name].numpy() for name in trainer.parameters()}


def test_steps_equal_those_of_pytorch():
    import torch
    import transformers

    trainer = tiny_trainer(compute=tp.float64, clip=0.5)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_inner": 32}
    config = transformers.GPT2Config(vocab_size=11, bos_token_id=0, eos_token_id=0, **sizes)
    peer = transformers.GPT2LMHeadModel(config).double().eval()
    start = as_transformers_has_them(trainer)
    peer.load_state_dict({name: torch.tensor(w) for name, w in start.items()}, strict=False)
    groups = [
        {"params": [p for p in peer.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step, outcome in enumerate(take_steps(trainer, 6)):
        (batch,) = CORPUS.training.for_step(trainer.hyper, step)
        ids, targets = (torch.tensor(part.astype(np.int64)) for part in batch)
        loss = torch.nn.functional.cross_entropy(peer(ids).logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = outcome.rate
        optimizer.step()
        assert outcome[:2] == pytest.approx((loss.item(), norm.item()), rel=1e-9)
    theirs = {name: weight.detach().numpy() for name, weight in peer.named_parameters()}
    assert_same_weights(as_transformers_has_them(trainer), theirs, atol=1e-8)


def test_the_default_schedule_warms_up_and_falls_to_a_tenth():
    rates = [Hyperparameters().rate_after(steps) for steps in (0, 99, 100, 1050, 2000)]
    assert rates == pytest.approx([1e-3 / 101, 1e-3 * 100 / 101, 1e-3, 5.5e-4, 1e-4])


def test_accumulation_weighs_each_target_alike():
    whole, parts = tiny_trainer(compute=tp.float64), tiny_trainer(compute=tp.float64)
    ((ids, targets),) = CORPUS.training.for_step(whole.hyper, 0)
    targets[0], targets[1, 2:] = IGNORED, IGNORED
    split = [Batch(ids[rows], targets[rows]) for rows in (slice(1), slice(1, 2), slice(2, 4))]
    assert parts.step(split) == pytest.approx(whole.step([Batch(ids, targets)]), rel=1e-12)
    assert_same_weights(weights_of(parts), weights_of(whole), atol=1e-10)


def test_every_device_takes_the_same_steps(device):
    ours, on_cpu = (take_steps(tiny_trainer(name), 2) for name in (device, "cpu"))
    np.testing.assert_allclose(ours, on_cpu, rtol=1e-4)


@pytest.mark.parametrize("compute", [tp.float16, tp.bfloat16], ids=str)
def test_16_bit_compute_follows_float32_over_float32_weights(compute):
    narrow = tiny_trainer(compute=compute)
    ours, wide = take_steps(narrow, 4), take_steps(tiny_trainer(), 4)
    assert ours != wide
    np.testing.assert_allclose(ours, wide, rtol=0.02)
    assert {variable.dtype for variable in narrow.state().values()} == {tp.float32}


def test_a_loss_scale_that_overflows_is_halved_and_costs_no_step():
    high, usual = tiny_trainer(compute=tp.float16), tiny_trainer(compute=tp.float16)
    high.loss_scale = 2.0**30
    np.testing.assert_allclose(take_steps(high, 2), take_steps(usual, 2), rtol=1e-3)
    assert FIRST_LOSS_SCALE <= high.loss_scale < 2**24


def test_loss_scaling_keeps_gradients_that_float16_would_flush():
    def norm(compute, scale=None):
        gpt = tiny_gpt(compute=compute, std=1e-4)
        body = gpt.module.freeze().transformer
        nn.init.constant_(body.ln_f.weight, 1e-3)
        body.h[0].mlp.c_fc.weight.requires_grad = True
        trainer = Trainer(gpt, Hyperparameters())
        trainer.loss_scale = scale or trainer.loss_scale
        return take_steps(trainer, 1)[0].gradient_norm

    assert norm(tp.float16) == pytest.approx(norm(tp.float32), rel=0.02)
    assert norm(tp.float16, scale=1) < 0.5 * norm(tp.float32)


def test_only_the_chosen_tensors_are_trained():
    gpt = tiny_gpt()
    base = gpt.module.state_dict()
    nn.add_lora(gpt.module, 2, targets=["h.0.attn.c_attn"])
    trainer = Trainer(gpt, Hyperparameters(batch=4, warmup=0))
    batches = CORPUS.training.for_step(trainer.hyper, 0)
    before = trainer.evaluate(batches)
    assert trainer.step(batches).loss == pytest.approx(before)
    assert trainer.evaluate(batches) < before
    assert [name.split(".")[-2] for name in trainer.parameters()] == ["lora_A", "lora_B"]
    after = gpt.module.state_dict()
    assert_same_weights({name: after[name] for name in base}, base)


def test_a_loss_that_is_not_finite_names_its_op_and_changes_nothing():
    gpt = tiny_gpt(activation_function="relu")
    for layer in gpt.module.transformer.h[1].mlp.children():
        layer.weight.assign(layer.weight * 1e25)
    trainer = Trainer(gpt, Hyperparameters(batch=2))
    before = weights_of(trainer)
    with pytest.raises(DivergedError, match=r"loss of step 1 .* matmul in block 1 > mlp"):
        take_steps(trainer, 1)
    assert_same_weights(weights_of(trainer), before)
    assert trainer.steps_taken == 0


class SteepBias(nn.Module):
    """A norm and a bias that begins at zero, whose gradient is in proportion to `steepness`."""

    def __init__(self, steepness, dtype, device):
        self.root = tp.asarray(steepness**0.5, dtype, device)
        self.halves = [nn.Parameter(tp.zeros(8, dtype, device)) for _ in range(2)]

    def forward(self, x):
        return tp.layer_norm(x) + tp.concat(self.halves) * self.root * self.root


def steep_trainer(steepness, device="cpu", compute=tp.float32, **options):
    gpt = tiny_gpt(device, compute)
    gpt.module.freeze().transformer.ln_f = SteepBias(steepness, gpt.dtype, device)
    return Trainer(gpt, Hyperparameters(batch=4, warmup=0, **options))


def gradient_of(trainer):
    return trainer.gradient(CORPUS.training.for_step(trainer.hyper, 0))


@pytest.mark.parametrize("steepness", [1e-30, 1e-20, 1e25])
def test_the_norm_is_right_where_its_squares_do_not_fit(steepness, device):
    usual = gradient_of(steep_trainer(1.0)).norm
    assert gradient_of(steep_trainer(steepness, device)).norm / steepness == pytest.approx(
        usual, 1e-4
    )


@pytest.mark.parametrize("steepness", [1e-200, 1e200])
def test_the_norm_is_right_in_float64_too(steepness):
    norms = (gradient_of(steep_trainer(x, compute=tp.float64)).norm / x for x in (steepness, 1.0))
    assert next(norms) == pytest.approx(next(norms), rel=1e-12)


@pytest.mark.parametrize("steepness", [1e25, 1e40])
def test_a_huge_gradient_is_clipped_as_any_other(steepness):
    huge, usual = (steep_trainer(x, clip=1e-6) for x in (steepness, 1e6))
    for trainer in (huge, usual):
        trainer.update(gradient_of(trainer))
    for name, variable in huge.state().items():
        np.testing.assert_allclose(variable.value.numpy(), usual.state()[name].value.numpy(), 1e-4)


def test_a_gradient_whose_square_adamw_cannot_keep_is_refused():
    with pytest.raises(DivergedError, match="bound it with `clip=`"):
        gradient_of(steep_trainer(1e25, clip=0))

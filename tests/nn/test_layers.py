"""Each layer against PyTorch's, or against Llama's in transformers."""

import copy
import inspect

import numpy as np
import pytest
import torch
from modules import assert_close, assert_same, differ, noise, some_ids, to_torch

import tensorproof as tp
from tensorproof import nn

LAYERS = {
    "linear": lambda nn: nn.Linear(8, 5),
    "linear-no-bias": lambda nn: nn.Linear(8, 5, False),
    "embedding": lambda nn: nn.Embedding(6, 8),
    "embedding-padded": lambda nn: nn.Embedding(6, 8, padding_idx=-2),
    "layer-norm": lambda nn: nn.LayerNorm(8),
    "layer-norm-two-axes": lambda nn: nn.LayerNorm((3, 8), 0.1, bias=False),
    "rms-norm": lambda nn: nn.RMSNorm(8),
    "rms-norm-two-axes": lambda nn: nn.RMSNorm([3, 8], 0.1),
    "sequence": lambda nn: nn.Sequential(
        *(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8, elementwise_affine=False), nn.SiLU()),
        *(nn.Identity(), nn.GELU("tanh"), nn.Linear(8, 4), nn.ReLU(), nn.Dropout(0)),
    ),
}


def assert_agree(ours, theirs, x, call=None):
    """In the output, and in the gradients of a random sum of it."""
    given = to_torch(x).requires_grad_(x.dtype.is_float)
    wanted = call(given) if call else theirs(given)
    weights = noise(*wanted.shape, seed=9)
    theirs.zero_grad()
    (wanted * to_torch(weights)).sum().backward()

    _, grads = nn.value_and_grad(ours, lambda: (ours(x) * weights).sum())()

    assert_close(ours(x), wanted, 5e-6)
    assert_close(grads, {name: p.grad for name, p in theirs.named_parameters()}, 1e-5)
    if x.dtype.is_float:
        assert_close(tp.vjp(ours, x)[1](weights)[0], given.grad, 1e-5)


def assert_agree_both_ways(ours, theirs, x, call=None):
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.4)
    theirs.load_state_dict(to_torch(ours.state_dict()))
    assert_agree(ours, theirs, x, call)

    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ours.load_state_dict(theirs.state_dict())
    assert_agree(ours, theirs, x, call)


@pytest.fixture(autouse=True)
def seeded():
    nn.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_as_pytorchs_from_either_state_dict(name, device):
    ours, theirs = LAYERS[name](nn), LAYERS[name](torch.nn)
    # The norms' inputs are so small that a wrong default for eps would show.
    x = noise(2, 3, 8) * (1e-3 if "norm" in name else 1)

    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_agree_both_ways(ours, theirs, some_ids(2, 9, below=6) if "embed" in name else x)


@pytest.mark.parametrize("name", ["Linear", "Embedding", "LayerNorm", "RMSNorm", "Dropout", "GELU"])
def test_arguments_have_pytorchs_names_defaults_and_places(name):
    ours, theirs = (inspect.signature(getattr(lib, name)).parameters for lib in (nn, torch.nn))
    by_place = [n for n, p in ours.items() if p.kind is not p.KEYWORD_ONLY]
    shared = ours.keys() - {"zero_centered"}

    assert {n: ours[n].default for n in shared} == {n: theirs[n].default for n in shared}
    assert by_place == list(theirs)[: len(by_place)]


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Linear(4, 4000),
        lambda nn: nn.Embedding(100, 100),
        lambda nn: nn.LayerNorm(5),
        lambda nn: nn.RMSNorm(5),
    ],
)
def test_first_values_have_pytorchs_distribution(make):
    ours, theirs = make(nn).state_dict(), make(torch.nn).state_dict()

    for name, x in ours.items():
        sample, other = np.sort(x.numpy(), None), np.sort(theirs[name].numpy(), None)
        below = np.searchsorted(other, sample, "right") - np.searchsorted(sample, sample, "right")
        # Kolmogorov-Smirnov, at a level of about 1e-5.
        assert np.abs(below).max() <= 3.5 * np.sqrt(x.size) * (sample[0] != sample[-1]), name


def test_the_padding_row_starts_as_zeros():
    rows = nn.Embedding(4, 3, padding_idx=-1).weight.numpy()

    assert (rows == 0).all(1).tolist() == [False, False, False, True]


def test_a_seed_gives_the_same_weights_on_every_device_and_in_every_dtype(device):
    def weights(seed, **place):
        nn.seed(seed)
        return [nn.Linear(4, 4, **place).state_dict() for _ in range(2)]

    first, second = weights(3)

    assert_same([first, second], weights(3, device="cpu"))
    assert_close(first["weight"].astype("f64"), weights(3, dtype="f64")[0]["weight"])
    assert differ(first, second)
    assert differ(first, weights(4)[0])


def test_the_first_weights_are_not_the_draw_of_the_seeds_own_key():
    assert differ(nn.Embedding(4, 4).weight, tp.random.normal(tp.random.key(0), (4, 4)))


def llama_config(**options):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    return LlamaConfig(**sizes, **options, attn_implementation="sdpa")


@pytest.mark.parametrize(("kv_heads", "head_dim", "bias"), [(4, 4, False), (2, 8, True)])
def test_attention_is_llamas(kv_heads, head_dim, bias, device):
    from transformers.models.llama import modeling_llama as llama

    config = llama_config(num_key_value_heads=kv_heads, head_dim=head_dim, attention_bias=bias)
    theirs, rotary = llama.LlamaAttention(config, 0), llama.LlamaRotaryEmbedding(config)
    ours = nn.Attention(16, 4, kv_heads, head_dim, bias=bias, rotary=nn.RotaryEmbedding(head_dim))

    def call(x):
        return theirs(x, rotary(x, torch.arange(5)[None]), None)[0]

    assert_agree_both_ways(ours, theirs, noise(2, 5, 16), call)


@pytest.mark.parametrize("bias", [False, True])
def test_the_gated_mlp_is_llamas(bias, device):
    from transformers.models.llama.modeling_llama import LlamaMLP

    theirs = LlamaMLP(llama_config(mlp_bias=bias))

    assert_agree_both_ways(nn.GatedMLP(16, 24, bias), theirs, noise(2, 5, 16))


def test_attention_takes_a_mask_and_can_keep_the_last_token_alone():
    layer, x = nn.Attention(8, 2, qk_norm_eps=1e-6, causal=False), noise(2, 5, 8)
    causal = nn.Attention(8, 2, qk_norm_eps=1e-6)
    causal.load_state_dict(layer.state_dict())
    mask = tp.tril(tp.ones((5, 5), tp.bool))

    assert differ(layer(x), causal(x))
    assert_close(layer(x, mask=mask), causal(x))
    assert_close(layer(x, mask=mask, last_only=True), causal(x)[:, -1:])
    with pytest.raises(TypeError, match="pass a mask as `mask=`"):
        layer(x, mask)


def test_dropout_keeps_the_mean_and_draws_anew_on_each_call(device):
    layer, x = nn.Dropout(0.25), tp.ones((100, 100))

    first, pullback = tp.vjp(layer, x)

    assert np.unique(first.numpy()).tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.025)
    assert_same(pullback(x)[0], first)
    assert differ(first, layer(x))
    assert layer.eval()(x) is x
    assert_same(nn.Dropout(1)(x * np.inf), x * 0)
    assert layer.state_dict() == {}


def test_copies_of_a_layer_draw_masks_of_their_own():
    block = nn.Sequential(nn.Dropout(0.5))

    masks = [layer(tp.ones(64)).numpy().tobytes() for layer in (copy.deepcopy(block), block)]

    assert masks[0] != masks[1]


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: nn.Linear(4, 2)(noise(3, 5)), ValueError, "Linear: the last axis must have 4"),
        (lambda: nn.Linear(4, 2)(np.ones(4)), TypeError, "Linear: .*tp.asarray"),
        (lambda: nn.Linear(4, 2)(some_ids(4)), TypeError, "Linear: .*cast it"),
        (lambda: nn.Linear(0, 2), ValueError, "`in_features` must be at least 1"),
        (lambda: nn.Linear(2, 2, dtype="i32"), TypeError, "must be a float dtype"),
        (lambda: nn.Embedding(4, 2)(noise(3)), TypeError, "Embedding: `ids` needs"),
        (lambda: nn.Embedding(4, 2)([1, 2]), TypeError, "Embedding: .*tp.asarray"),
        (lambda: nn.Embedding(4, 2)(tp.asarray([4])), IndexError, r"4 .* outside \[0, 4\)"),
        (lambda: nn.Embedding(4, 2, 4), ValueError, "`padding_idx` must be below 4"),
        (lambda: nn.LayerNorm(4)(noise(4, 3)), ValueError, r"LayerNorm: .* must be \[4\]"),
        (lambda: nn.Dropout(1.5), ValueError, "`p` must be from 0 to 1"),
        (lambda: nn.Attention(10, 4), ValueError, "4 heads do not divide"),
        (lambda: nn.Attention(8, 4, 3), ValueError, "3 KV heads do not divide"),
        (lambda: nn.Attention(8, 2)(noise(3, 8)), ValueError, r"needs \[batch, time"),
        (lambda: nn.RotaryEmbedding(3), ValueError, "an even `dim`"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "modules one by one"),
    ],
)
def test_a_mistake_is_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_rotary_positions_put_no_float64_op_into_a_step():
    rotary, x = nn.RotaryEmbedding(6, base=77), tp.ones((1, 2, 5, 6))

    assert "float64" not in str(tp.explain(rotary, x))
    assert rotary(x)[0, 0, 4, 0].item() == pytest.approx(np.cos(4) - np.sin(4))


@pytest.mark.parametrize("x", [tp.arange(3), tp.ones(3, "bool"), np.ones(3)])
def test_dropout_refuses_what_it_could_not_scale(x):
    with pytest.raises(TypeError, match=r"^Dropout: `x`"):
        nn.Dropout(0.3)(x)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_over_two_axes_takes_an_empty_batch(kind):
    assert kind((2, 3))(tp.zeros((0, 2, 3))).shape == (0, 2, 3)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_id_outside_the_table_is_blamed_on_the_embedding(is_quantized, device):
    table = nn.Embedding(4, 32)
    if is_quantized:
        nn.quantize(table)
    replayed = tp.capture(table)
    for _ in range(2):
        replayed(tp.asarray([0]))

    for look_up in (table, replayed):
        with pytest.raises(IndexError, match=r"^Embedding: 4 in `ids` is outside \[0, 4\)"):
            look_up(tp.asarray([4])).numpy()


def test_a_rotary_base_that_is_set_later_counts():
    x, rotary = noise(1, 1, 3, 8), nn.RotaryEmbedding(8)
    rotary.base = 50
    assert rotary(x).tolist() == nn.RotaryEmbedding(8, 50)(x).tolist()
    with pytest.raises(ValueError, match="set `frequencies`"):
        nn.RotaryEmbedding(2, frequencies=[0.5]).base = 50

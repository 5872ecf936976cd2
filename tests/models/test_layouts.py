"""A family's layouts, and the reading of weights into their place."""

import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorproof as tp
from tensorproof import nn
from tensorproof.models import Family, Layout, Model, families, load
from tensorproof.models.formats import filling
from tensorproof.serialization import reader

CONFIG = {"model_type": "laid_out", "vocab_size": 11, "max_position_embeddings": 8}
PARTS = ("first.weight", "second.weight")


class Pair(nn.Module):
    def __init__(self, stacked, second_rows):
        self.embed = nn.Embedding(11, 5)
        layer = (lambda *sizes: nn.ExpertLinear(3, *sizes)) if stacked else nn.Linear
        self.first, self.second = layer(5, 7), layer(5, second_rows)

    def forward(self, ids):
        return self.embed(ids) @ self.embed.weight.T


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Gives a module, after it is saved to `tmp_path` under a layout."""
    monkeypatch.setattr(filling, "FILL_BYTES", 50)
    monkeypatch.setattr(reader, "CHUNK_ELEMENTS", 30)
    monkeypatch.setattr(reader, "_SKIPPING_BYTES", 90)

    def save(layout, second_rows=7):
        family = Family("laid_out", lambda _: Pair(layout.stacked, second_rows), layouts=(layout,))
        monkeypatch.setitem(families._registered, "laid_out", family)
        module = family.build(None)
        Model(module, config=CONFIG, context=8).save(tmp_path)
        return module

    return save


@pytest.mark.parametrize("stored", ["both", "stacked", "each.{}"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_layout_is_written_as_it_says_and_read_back(
    saved, tmp_path, device, stored, interleaved, transposed
):
    options = {"stacked": stored != "both", "interleaved": interleaved, "transposed": transposed}
    module = saved(Layout(stored, PARTS, **options), 7 if interleaved else 4)
    first, second = module.first.weight.numpy(), module.second.weight.numpy()
    wanted = np.concatenate([first, second], -2)
    if interleaved:
        wanted[..., 0::2, :], wanted[..., 1::2, :] = first, second
    file = load_file(tmp_path / "model.safetensors")
    found = file[stored] if stored in file else np.stack([file[f"each.{n}"] for n in range(3)])
    np.testing.assert_array_equal(found, wanted.swapaxes(-1, -2) if transposed else wanted)
    for dtype in (None, "float64"):  # as stored, and converted on the way
        loaded = load(tmp_path, device, dtype).module.state_dict()
        for name, tensor in module.state_dict().items():
            np.testing.assert_array_equal(loaded[name].numpy(), tensor.numpy())


def test_a_layout_that_cannot_hold_its_parts_is_refused(saved):
    with pytest.raises(ValueError, match=r"both does not fit first.weight \[7, 5\], second"):
        saved(Layout("both", PARTS, interleaved=True), 4)
    with pytest.raises(ValueError, match="stacked=True"):
        Layout("each.{}", PARTS)
    with pytest.raises(TypeError, match="a tuple of names"):
        Layout("both", "first.weight")


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("in_helper", [False, True])
def test_a_failed_read_on_any_thread_ends_the_load(saved, tmp_path, monkeypatch, error, in_helper):
    saved(Layout("both", PARTS))
    read, has_failed = reader.StoredTensor.read_into, threading.Event()

    def failing(*arguments):
        if (threading.current_thread() is not threading.main_thread()) == in_helper:
            has_failed.set()
            raise error
        assert has_failed.wait(30)
        read(*arguments)

    monkeypatch.setattr(reader.StoredTensor, "read_into", failing)
    monkeypatch.setattr(type(tp.kernels.devices.backend_for("cpu")), "filling_threads", lambda _: 3)
    threads = threading.active_count()
    with pytest.raises(error):
        load(tmp_path, "cpu")
    assert threading.active_count() == threads

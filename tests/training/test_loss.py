"""A head and its loss in chunks of rows."""

import math
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
from processes import run_python
from training.tiny_runs import SIZES, TEXT, tiny_gpt

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.plan import intercept
from tensorproof.models.training import loss
from tensorproof.models.training.data import IGNORED, Batch
from tensorproof.models.training.hyperparameters import Hyperparameters
from tensorproof.models.training.trainer import Trainer

WIDE = replace(SIZES, vocab_size=501, layers=1)
IDS = np.random.default_rng(0).integers(WIDE.vocab_size, size=(4, 9))
BATCH = Batch(IDS[:, :-1], np.where(np.arange(32).reshape(4, 8) < 13, IGNORED, IDS[:, 1:]))
ROWS = 12  # so that there are chunks of 11, 11 and 10, and the first has no target


def trainer_of(head, device="cpu", compute=tp.float32):
    gpt = tiny_gpt(device, compute, WIDE, std=0.3, tie_word_embeddings=head != "untied")
    if head == "quantized":
        nn.quantize(gpt.module)
    if head in ("adapted", "quantized"):
        nn.seed(1)
        nn.add_lora(gpt.module, 2, targets=["lm_head", "c_attn"])
        for factor in gpt.module.trainable_parameters().values():
            nn.init.normal_(factor, std=0.2)
    return Trainer(gpt, Hyperparameters())


def assert_chunks_give_the_whole(monkeypatch, head, device, compute, tolerance):
    whole = trainer_of(head, "cpu", compute).gradient([BATCH])
    monkeypatch.setattr(loss, "MOST_LOGITS", ROWS * WIDE.vocab_size)
    trainer = trainer_of(head, device, compute)
    for _ in ("recorded", "replayed"):
        ours = trainer.gradient([BATCH])
        assert ours[:2] == pytest.approx(whole[:2], rel=tolerance)
        assert trainer.evaluate([BATCH]) == pytest.approx(whole.loss, rel=tolerance)
        for name, theirs in whole.tensors.items():
            atol = tolerance * np.abs(theirs.numpy()).max()
            np.testing.assert_allclose(ours.tensors[name].numpy(), theirs.numpy(), 0, atol)


@pytest.mark.parametrize(
    ("head", "compute", "tolerance"),
    [
        ("tied", tp.float64, 1e-12),
        ("untied", tp.float64, 1e-12),
        ("adapted", tp.float32, 1e-5),
        ("quantized", tp.float32, 1e-5),
        ("tied", tp.float16, 4e-3),
        ("untied", tp.bfloat16, 2e-2),
    ],
    ids=str,
)
def test_chunks_give_the_whole_batchs_loss_and_gradient(monkeypatch, head, compute, tolerance):
    assert_chunks_give_the_whole(monkeypatch, head, "cpu", compute, tolerance)


def test_every_device_replays_the_chunks(monkeypatch, device):
    assert_chunks_give_the_whole(monkeypatch, "tied", device, tp.float32, 1e-4)


@pytest.mark.parametrize("head", ["tied", "adapted", "quantized"])
def test_only_one_chunks_logits_are_alive_at_a_time(monkeypatch, head):
    monkeypatch.setattr(loss, "MOST_LOGITS", 4 * WIDE.vocab_size)
    trainer, made, most = trainer_of(head), [], []

    def count(plan, arguments, proceed):
        result = proceed()
        shape = plan.output.shape
        if (
            len(shape) > 1
            and shape[-1] == WIDE.vocab_size
            and shape[-2] not in (2, WIDE.width, WIDE.vocab_size)
        ):
            made.append((weakref.ref(result), math.prod(shape[:-1])))
            most.append(sum(rows for tensor, rows in made if tensor() is not None))
        return result

    with intercept(count):
        trainer.step([BATCH])
        trainer.evaluate([BATCH])
    assert max(rows for _, rows in made) == 4
    assert max(most) <= 16  # The batch's logits and their gradient would be 64.


def test_a_lazy_device_works_on_one_chunk_at_a_time(monkeypatch):
    mx = pytest.importorskip("mlx.core")
    sizes = replace(WIDE, vocab_size=2**14, width=2, mlp_width=2)
    monkeypatch.setattr(loss, "MOST_LOGITS", 2 * sizes.vocab_size)
    trainer = Trainer(tiny_gpt("mlx-cpu", sizes=sizes), Hyperparameters())
    batches = [Batch(IDS[:, :8], IDS[:, :8])]
    for work in (trainer.gradient, trainer.evaluate):
        work(batches)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        work(batches)
        # MLX makes about 13 temporaries for a chunk, and over 30 for 16 chunks side by side.
        assert mx.get_peak_memory() - before < 24 * 4 * loss.MOST_LOGITS


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
sys.modules["matplotlib"] = None
from tensorproof.backends import set_threads
set_threads(2)  # Each thread takes address space.
from tensorproof.cli.main import main
main()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to the cap")
def test_a_vocabulary_of_256000_and_a_context_of_2048_take_steps_in_4_gb(tmp_path):
    from models.families import make_family

    make_family(tmp_path / "base", "llama", vocab_size=256_000, max_position_embeddings=2048)
    (tmp_path / "text.txt").write_text(TEXT * 24, encoding="utf-8")
    options = "--out", "out", "--context", "2048", "--steps", "1", "--device", "cpu"
    arguments = "-c", CAPPED, "finetune", "base", "text.txt", *options
    done = run_python(*arguments, cwd=tmp_path)
    assert (done.returncode, "1 steps" in done.stdout) == (0, True), done.stderr

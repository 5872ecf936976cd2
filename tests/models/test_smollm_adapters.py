"""Fine-tuning and merging the published SmolLM2."""

import json

import pytest
import torch
from models.checkpoints import mean_kl, reference_logits, reference_model
from models.lora import adapted_reference, run_command

from tensorproof.models import load
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder

pytestmark = [pytest.mark.hub, pytest.mark.slow]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = "rope", "map", "lamp", "flag", "drum", "coin", "boot", "net", "oar", "bell"
CHATS = [
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Where is the {thing}?"},
        {"role": "assistant", "content": f"Arr, the {thing} be below deck!"},
    ]
    for thing in THINGS
]
ASKED = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhere is the bell?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
ANSWER = "Arr, the bell be below deck!<|im_end|>"


def finetuned(base, folder, capfd):
    """The adapter, and its first and last records. The last conversation is the one held out."""
    file, out = folder / "chats.jsonl", folder / "adapter"
    file.write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    options = "--steps", 8, "--batch", 2, "--rate", 0.002, "--warmup", 0, "--device", "cpu"
    status, _, errors = run_command(capfd, "finetune", base, file, "--out", out, *options)
    assert status == 0, errors
    first, *_, last = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    with capfd.disabled():
        print(f"Held-out loss {first['held_out_loss']:.4f}, then {last['held_out_loss']:.4f}")
    assert last["held_out_loss"] < first["held_out_loss"] / 2
    return out, last


def test_peft_finds_our_loss_on_the_answer_alone_and_agrees_with_the_merge(tmp_path, capfd):
    adapter, last = finetuned(NAME, tmp_path, capfd)
    merged = tmp_path / "merged"
    arguments = "merge", NAME, adapter, "--out", merged, "--dtype", "float32", "--device", "cpu"
    assert run_command(capfd, *arguments) == (0, [], [])

    model = load(NAME, "cpu", adapter=adapter)
    ids, count = model.encode(ASKED + ANSWER), len(model.encode(ANSWER))
    wanted = reference_logits(adapted_reference(NAME, adapter), [ids])
    logits, targets = torch.tensor(wanted[0, -count - 1 : -1]), torch.tensor(ids[-count:])
    loss = torch.nn.functional.cross_entropy(logits, targets).item()
    assert (last["held_out_tokens"], last["held_out_loss"]) == (count, pytest.approx(loss, 1e-3))

    applied = mean_kl(wanted, model([ids]).numpy())
    after_merge = mean_kl(wanted, reference_logits(reference_model(merged), [ids]))
    print(f"KL from PEFT's unmerged model: {applied:.1e} applied, {after_merge:.1e} merged")
    assert max(applied, after_merge) <= 1e-7


def test_a_4_bit_base_learns_too(tmp_path, capfd):
    write_folder(open_checkpoint(NAME), tmp_path / "base", bits=4, device="cpu")
    adapter, _ = finetuned(tmp_path / "base", tmp_path, capfd)
    model = load(tmp_path / "base", "cpu", adapter=adapter)
    assert model.generate(ASKED, max_tokens=4, temperature=0).startswith("Arr")

"""`tensorproof finetune`."""

import json
import math
import shutil

import pytest
import torch
from models.chats import SPECIAL_TOKENS, TEMPLATES, chat_tokenizer
from models.checkpoints import edit_tensors, mean_kl, reference_logits, reference_model
from models.lora import adapted_reference, make_base, run_command

from tensorproof.models import load
from tensorproof.models.loading import open_checkpoint
from tensorproof.models.quantization.conversion import write_folder
from tensorproof.models.training import new_tokenizer as vocabulary
from tensorproof.models.training.pretrained_corpus import read_corpus

ANSWER = "yes, sir"
CHATS = [
    [{"role": "user", "content": f"Is {n * 37} odd?"}, {"role": "assistant", "content": ANSWER}]
    for n in range(10)
]
QUICK = "--steps", 6, "--batch", 2, "--rate", 0.02, "--warmup", 0, "--rank", 2, "--alpha", 5


def chat_base(folder, kind):
    make_base(folder, kind, vocab_size=260)
    chat_tokenizer().save(str(folder / "tokenizer.json"))
    settings = SPECIAL_TOKENS | {"chat_template": TEMPLATES["headers"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_base(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture
def chats(tmp_path):
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    return tmp_path / "chats.jsonl"


@pytest.fixture
def finetune(capfd, monkeypatch):
    monkeypatch.setattr(
        "tensorproof.models.training.running.try_plot", lambda store: None
    )  # it is slow

    def run(base, file, out, *options):
        status, _, errors = run_command(capfd, "finetune", base, file, "--out", out, *options)
        assert status == 0, errors
        return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]

    return run


def loss_of_last_answer(reference):
    text = "<|endoftext|><|start|>u\nIs 333 odd?<|end|>\n<|start|>a\nyes, sir<|end|>"
    ids = torch.tensor(chat_tokenizer().encode(text, add_special_tokens=False).ids)
    logits, count = torch.tensor(reference_logits(reference, [ids.tolist()])[0]), len(ANSWER) + 1
    return torch.nn.functional.cross_entropy(logits[-count - 1 : -1], ids[-count:]).item()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", ["--targets", "all-linear"]),
        ("qwen2", ["--targets", "v_proj,up_proj"]),
        ("gpt2", []),
        ("gpt_neox", []),
    ],
)
def test_the_answers_are_learnt_and_peft_agrees(tmp_path, chats, finetune, kind, options):
    base, out = chat_base(tmp_path / "base", kind), tmp_path / "adapter"
    first, *steps = finetune(base, chats, out, *QUICK, *options)
    assert {step["tokens"] for step in steps} == {2 * (len(ANSWER) + 1)}
    before, after = first["held_out_loss"], steps[-1]["held_out_loss"]
    assert after < before - 0.2

    reference = adapted_reference(base, out)
    assert before == pytest.approx(loss_of_last_answer(reference_model(base)), abs=1e-4)
    assert after == pytest.approx(loss_of_last_answer(reference), abs=1e-4)
    ids = [list(range(40))]
    assert mean_kl(reference_logits(reference, ids), load(base, adapter=out)(ids).numpy()) < 1e-10


def test_a_quantized_base_learns_as_its_weights_in_floats_do(
    base, chats, tmp_path, finetune, device
):
    write_folder(open_checkpoint(base), packed := tmp_path / "packed", bits=4, device="cpu")
    write_folder(open_checkpoint(packed), floats := tmp_path / "floats", device="cpu")
    ours = finetune(packed, chats, tmp_path / "a", *QUICK, "--steps", 2, "--device", device)
    theirs = finetune(floats, chats, tmp_path / "b", *QUICK, "--steps", 2, "--device", "cpu")
    assert ours[-1]["held_out_loss"] == pytest.approx(theirs[-1]["held_out_loss"], abs=1e-3)
    assert ours[-1]["held_out_loss"] < ours[0]["held_out_loss"]


@pytest.mark.parametrize(
    "options", [["--compute", "float64"], ["--format", "lines", "--compute", "float16"]], ids=str
)
def test_plain_text_is_learnt(base, tmp_path, finetune, options):
    (text := tmp_path / "text.txt").write_text("ab ab ab\n" * 30)
    log = finetune(base, text, tmp_path / "out", *QUICK, "--context", 16, *options)
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss"] - 0.2


def test_a_run_resumes_bit_for_bit_and_only_on_its_base(base, chats, tmp_path, finetune, capfd):
    # Within the warm-up, the rate does not depend on the number of steps.
    options = *QUICK, "--warmup", 9, "--targets", "q_proj"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    finetune(base, chats, whole, *options)
    finetune(base, chats, parts, *options, "--steps", 3)

    other = chat_base(tmp_path / "other", "llama")
    edit_tensors(other, lambda tensors: {name: 1.01 * x for name, x in tensors.items()})
    for model, extra, words in [
        (base, [], "continue it with --resume"),
        (base, ["--resume", "--rank", 3], "has --rank 2"),
        (base, ["--resume", "--targets", "all-linear"], "has --targets q_proj"),
        (other, ["--resume"], "other weights"),
    ]:
        _, _, [line] = run_command(capfd, "finetune", model, chats, "--out", parts, *extra)
        assert words in line

    # The same conversations, as another program would save them.
    lines = (json.dumps({"messages": chat}) for chat in CHATS)
    chats.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    finetune(base, chats, parts, "--resume", "--steps", 6)
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert (parts / name).read_bytes() == (whole / name).read_bytes()


def test_the_first_rules_take_the_special_tokens_of_tokenizer_config(base, chats, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": "<|start|>"}))

    def first_tokens(version):
        kept = {"version": version}
        adapted, _ = read_corpus(open_checkpoint(folder), chats, "chat", 64, 0, kept)
        new, _ = vocabulary.read_corpus(chats, "chat", 64, 0, str(folder), False, kept)
        return {chat_tokenizer().id_to_token(corpus.training.ids[0]) for corpus in (adapted, new)}

    assert (first_tokens(1), first_tokens(2)) == ({"<|endoftext|>"}, {"<|start|>"})


def test_targets_that_spell_out_the_default_resume_it(base, chats, tmp_path, finetune):
    finetune(base, chats, tmp_path / "out", *QUICK, "--steps", 1)
    every = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
    log = finetune(base, chats, tmp_path / "out", "--resume", "--steps", 2, "--targets", every)
    assert log[-1]["step"] == 2


def test_a_long_conversation_is_learnt_whole_under_the_template_that_the_adapter_brings(
    tmp_path, finetune
):
    base = make_base(tmp_path / "base", "gpt2", n_positions=2048, eos_token_id=256)
    question = "Is it so? " * 60
    (file := tmp_path / "alpaca.json").write_text(
        json.dumps([{"instruction": question, "input": "", "output": ANSWER}] * 2, indent=1)
    )
    first, _ = finetune(base, file, tmp_path / "out", "--steps", 1, "--batch", 1)
    model = load(base, adapter=tmp_path / "out")
    prompt = model.chat().stream(question).prompt_tokens
    assert prompt == model.encode(f"### Instruction:\n{question}\n\n### Response:\n")
    answer = model.encode(f"{ANSWER}<|endoftext|>")
    logits = torch.tensor(reference_logits(reference_model(base), [prompt + answer])[0])
    loss = torch.nn.functional.cross_entropy(logits[len(prompt) - 1 : -1], torch.tensor(answer))
    assert first["held_out_loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("added", "options", "status", "words"),
    [
        (b"{oops", [], 1, "line 11: not valid JSON"),
        (b'[{"role": "user", "content": "Hi"}]', [], 1, "line 11: no message is the assistant's"),
        (b'[{"role": "assistant", "content": "", "weight": 2}]', [], 1, '"weight": 2; only 0'),
        (b"caf\xe9", [], 1, "UTF-8"),
        (b"", ["--batch", 10], 1, "too short for one batch"),
        (b"", ["--targets", "c_attn"], 2, "choose among q_proj, k_proj"),
        (b"", ["--rank", 0], 2, "rank must be"),
        (b"", ["--rank", 33], 2, "past the 32"),
        (b"", ["--context", 81], 2, "from 1 to 80"),
        (b"", ["--format", "csv"], 2, "--format"),
        (b"", ["--compute", "int8"], 2, "--compute"),
    ],
)
def test_a_mistake_gets_one_line(base, chats, tmp_path, capfd, added, options, status, words):
    chats.write_bytes(chats.read_bytes() + added)
    arguments = "finetune", base, chats, "--out", tmp_path / "out", *options
    ended, printed, [line] = run_command(capfd, *arguments)
    assert (ended, printed, words in line) == (status, [], True)
    assert not (tmp_path / "out").exists()


def test_a_base_that_cannot_be_trained_is_blamed(base, chats, tmp_path, capfd):
    broken = shutil.copytree(base, tmp_path / "broken")
    name = "model.layers.1.mlp.down_proj.weight"
    edit_tensors(broken, lambda tensors: tensors | {name: tensors[name] * math.nan})
    status, _, lines = run_command(capfd, "finetune", broken, chats, "--out", tmp_path / "a")
    assert (status, lines[-1].endswith("layers.1.mlp.down_proj.weight holds NaN or inf")) == (
        1,
        True,
    )

    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["odd", "sir"])
    tokenizer.save(str(broken / "tokenizer.json"))
    status, _, [line] = run_command(capfd, "finetune", broken, chats, "--out", tmp_path / "b")
    assert (status, "the model has only 260 tokens" in line) == (1, True)

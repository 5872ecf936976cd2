"""A checkpoint's own sampling settings, and the other options on the command line."""

import io
import json
import math
import sys

import pytest
import torch
from models.chats import make_chat_checkpoint
from models.checkpoints import reference_model
from models.gguf_files import tiny_llama, write
from processes import run_here

from tensorproof.models import load
from tensorproof.models.generation.checkpoint_settings import settings_of

QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}
QWEN |= {"repetition_penalty": 1.05, "pad_token_id": 1, "transformers_version": "4.51.0"}
TAKEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


def with_settings(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (QWEN, TAKEN),
        ({"_from_model_config": True, "eos_token_id": 2}, {"temperature": 0}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        ({"do_sample": True, "cache_implementation": "hybrid", "top_p": None}, {"top_k": 50}),
        ({"do_sample": True, "top_k": 0, "num_beams": 1, "typical_p": 1.0, "min_length": 0}, {}),
        (
            {"max_new_tokens": 9, "stop_strings": ["."], "suppress_tokens": [4]},
            {"temperature": 0, "max_tokens": 9, "stop": ["."], "logit_bias": {4: -math.inf}},
        ),
    ],
)
def test_they_are_read_as_transformers_reads_them(config, wanted):
    assert settings_of("m", config, {}) == wanted


def test_the_greedy_text_is_that_of_transformers(folder):
    settings = {"repetition_penalty": 1.4, "max_new_tokens": 20, "temperature": 5.0}
    free = load(folder).complete("Once", **settings_of("m", settings, {})).tokens
    banned = list(dict.fromkeys(free))
    settings |= {"suppress_tokens": banned[:1], "bad_words_ids": [banned[1:2]]}
    model = load(with_settings(folder, settings | {"sequence_bias": [[[9], 2.0]]}))
    wanted = reference_model(folder).generate(torch.tensor([model.encode("Once")]))
    assert model.complete("Once", **model.sampling_settings()).tokens == wanted[0, 4:].tolist()


def test_what_the_caller_gives_wins():
    own = {"temperature": 1.0, "top_k": None, "logit_bias": {"4": 1, 6: 2}}
    found = settings_of("m", QWEN | {"suppress_tokens": [4, 5]}, own)
    assert found == TAKEN | own | {"logit_bias": {4: 1, 5: -math.inf, 6: 2}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_beams": 4, "typical_p": 0.9}, "not supported: num_beams = 4, typical_p = 0.9;"),
        ({"forced_eos_token_id": 0}, "not supported: forced_eos_token_id = 0"),
        ({"bad_words_ids": [[1, 2]]}, "not supported: bad_words_ids"),
        ({"tomorrows_sampler": 0.5}, "not supported: tomorrows_sampler"),
        ({"do_sample": "yes"}, "cannot be used: do_sample must be true or false"),
        ({"top_p": 7}, "cannot be used: top_p must be"),
        ({"suppress_tokens": 5}, "cannot be used: suppress_tokens must be a list"),
        ({"sequence_bias": [1]}, "cannot be used: sequence_bias must be a list"),
    ],
)
def test_a_setting_that_we_lack_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        settings_of("m", config, {})


def test_a_gguf_file_has_them_too(tmp_path):
    metadata, tensors = tiny_llama()
    own = {"temp": 0.7, "top_k": 20, "top_p": 0.8, "penalty_repeat": 1.05, "mirostat": 0}

    def settings(**changes):
        keys = {f"general.sampling.{key}": value for key, value in (own | changes).items()}
        return load(write(tmp_path / "m.gguf", metadata | keys, tensors)).sampling_settings()

    assert settings() == TAKEN
    assert settings(temp=-1.0) == TAKEN | {"temperature": 0}
    with pytest.raises(ValueError, match="not supported: mirostat = 2, penalty_last_n = 64"):
        settings(mirostat=2, penalty_last_n=64)


def generate(folder, *arguments):
    return run_here("generate", folder, "--seed=1", "--max-tokens=20", "--device=cpu", *arguments)


def test_the_command_takes_them_only_if_asked_and_a_flag_wins(folder):
    model, usual = load(with_settings(folder, QWEN)), {"seed": 1, "max_tokens": 20}
    assert generate(folder).stdout == model.generate("", **usual) + "\n"
    result = generate(folder, "--checkpoint-sampling", "--temperature=1")
    assert result.stdout == model.generate("", **TAKEN | usual | {"temperature": 1}) + "\n"
    assert "From the checkpoint: top_k 20, top_p 0.8, repetition_penalty 1.05\n" in result.stderr

    with_settings(folder, QWEN | {"num_beams": 2})
    assert generate(folder).returncode == 0
    refused = generate(folder, "--checkpoint-sampling")
    assert (refused.returncode, "num_beams = 2" in refused.stderr) == (1, True)


def test_each_flag_is_its_option(tiny, tmp_path):
    options = {"min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": -0.5}
    options |= {"frequency_penalty": 0.3, "logprobs": 2, "prompt_logprobs": 1, "eos_token_id": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [
        "--logit-bias",
        "256=3.5",
        "--logit-bias",
        '{"9": -Infinity}',
        "--keep-special-tokens",
    ]
    result = generate(tiny, "--prompt-ids", "[5, 6 7]", *flags, "--json", tmp_path / "run.json")

    options |= {"logit_bias": {256: 3.5, 9: -math.inf}, "skip_special_tokens": False}
    wanted = load(tiny).complete([5, 6, 7], seed=1, max_tokens=20, **options)
    report = json.loads((tmp_path / "run.json").read_text())
    assert (result.stdout, report["tokens"]) == (wanted.text + "\n", wanted.tokens)
    assert "<|endoftext|>" in wanted.text
    for name in ("logprobs", "prompt_logprobs"):
        entries = [each._asdict() for each in getattr(wanted, name)]
        assert report[name] == [e | {"top": [top._asdict() for top in e["top"]]} for e in entries]


def test_without_a_tokenizer_the_command_prints_ids(folder):
    (folder / "tokenizer.json").unlink()
    wanted = load(folder).complete([5, 6], seed=1, max_tokens=20, logprobs=0)
    result = generate(folder, "--prompt-ids=5,6", "--logprobs=0", "--ignore-eos")
    assert result.stdout == ",".join(map(str, wanted.tokens)) + "\n"
    shown = [line.split()[::2] for line in result.stderr.splitlines()[:-1]]
    assert shown == [[str(each.token), f"{each.logprob:.4f}"] for each in wanted.logprobs]


def test_the_chat_command_takes_them_too(tmp_path, monkeypatch):
    folder = with_settings(make_chat_checkpoint(tmp_path / "m"), QWEN | {"max_new_tokens": 6})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    flags = ["--checkpoint-sampling", "--seed=1", "--logprobs=0", "--presence-penalty=2"]
    run_here("chat", folder, *flags, "--device=cpu", "--json", tmp_path / "run.json")
    [turn] = json.loads((tmp_path / "run.json").read_text())["turns"]
    wanted = load(folder).chat(seed=1, presence_penalty=2, max_tokens=6, **TAKEN).stream("Hi")
    assert turn["text"] == "".join(wanted)
    assert [entry["token"] for entry in turn["logprobs"]] == wanted.tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--logit-bias=5"], "takes ID=BIAS"),
        (["--logit-bias=5=1", "--logit-bias=5=2"], "an id twice"),
        (["--prompt-ids=1,,2"], "--prompt-ids takes ids"),
        (["--prompt-ids=1", "--batch=a"], "--batch holds the prompts, so leave out --prompt-ids"),
        (["--eos-token-id=1", "--ignore-eos"], "not both"),
    ],
)
def test_a_mistake_is_found_before_the_load(arguments, message):
    result = generate("no/such-model", *arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, message in line) == (2, True), line

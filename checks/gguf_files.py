"""Loads GGUF files that llama.cpp's own converter and quantizer made.

python checks/gguf_files.py LLAMA_CPP_SOURCE FOLDER [--models NAME...]

It needs llama-cpp-python, whose source package has llama.cpp under vendor/, sentencepiece,
and the `dev` extra.
FOLDER keeps the files between runs. SmolLM2 is read in every type. The other families, and
Llama 3's scaling, are small random models with SmolLM2's tokenizer.
"""

import argparse
import logging
import runpy
import sys
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tensorproof import kernels as tp
from tensorproof.bench.models.llama_files import write_quantized
from tensorproof.files import replacing
from tensorproof.models import Model, load
from tensorproof.models.formats.source import open_source
from tensorproof.models.formats.tokenizer_files import copy_companions

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K_M", "Q6_K")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_ctx": 128},
    "gpt_neox": {"intermediate_size": 256},
    "llama": {"intermediate_size": 256, "num_key_value_heads": 2, "rope_parameters": LLAMA3},
    "qwen2": {"intermediate_size": 256, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32},
}
TEXT = "It's 1984: 12345 naïve cafés,\r\n\tthey'll say  猫 🦙<|im_end|> x  = 3.14159\n\n"
QUESTION = "What is the capital of France?"


def converted(source: Path, model: Path, path: Path, kind: str) -> Path:
    if not path.exists():
        script = str(source / "convert_hf_to_gguf.py")
        neox = import_module("transformers").GPTNeoXConfig
        to_dict = neox.to_dict
        # The converter asks for a key of transformers 4, which 5 drops.
        with_old_key = mock.patch.object(
            neox, "to_dict", lambda c: to_dict(c) | {"rotary_pct": 0.25}
        )
        with replacing(path) as draft, with_old_key:
            arguments = [script, str(model), "--outfile", str(draft), "--outtype", kind.lower()]
            with mock.patch.object(sys, "argv", arguments):
                runpy.run_path(script, run_name="__main__")
    return path


def compare_weights(path: Path, model: Model) -> Counter[str]:
    """Raises unless every matrix is the `gguf` package's. Returns how many there are of a type."""
    files: Any = import_module("models.gguf_files")
    reader = import_module("gguf").GGUFReader(path)
    parameters = dict(model.named_parameters())
    for name, expected in files.llama_weights(reader):
        found = tp.cast(parameters[name], tp.float32).numpy()
        if not np.array_equal(found, expected):
            raise AssertionError(f"{name} of {path} differs")
    return Counter(t.tensor_type.name for t in reader.tensors if len(t.shape) == 2)


def smollm(source: Path, folder: Path) -> Iterator[str]:
    original = load(SMOLLM)
    prompt = original.chat().stream(TEXT).prompt_tokens
    config = open_source(SMOLLM).find("config.json")
    assert config is not None
    for kind in KINDS:
        path = folder / f"{kind}.gguf"
        if kind in ("F16", "BF16"):
            converted(source, config.parent, path, kind)
        elif not path.exists():
            with replacing(path) as draft:
                write_quantized(folder / "F16.gguf", draft, kind)
        model = load(path)
        types = compare_weights(path, model)
        assert vars(model.module)["sizes"] == vars(original.module)["sizes"]
        assert model.encode(TEXT) == original.encode(TEXT)
        assert model.chat().stream(TEXT).prompt_tokens == prompt
        answer = model.chat(temperature=0).stream(QUESTION, max_tokens=12)
        assert "Paris" in "".join(answer), answer.text
        yield f"SmolLM2 {kind}: {dict(types)} equal; ids equal; {answer.text!r}"


def random_model(kind: str, folder: Path) -> Path:
    torch, transformers = import_module("torch"), import_module("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 49152, "max_position_embeddings": 128}
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **ends, **FAMILIES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    copy_companions(open_source(SMOLLM), folder)
    return folder


def families(source: Path, folder: Path) -> Iterator[str]:
    for kind in FAMILIES:
        made = folder / kind if (folder / kind).exists() else random_model(kind, folder / kind)
        # The converter would guess the splitting from the family's usual tokenizer.
        with mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="smollm"):
            path = converted(source, made, folder / f"{kind}.gguf", "F32")
        original, model = load(made), load(path)
        ids = original.encode(TEXT)
        assert model.encode(TEXT) == ids
        error = np.abs(model([ids]).numpy() - original([ids]).numpy()).max()
        assert error < 1e-4, (kind, error)
        yield f"{kind}: ids equal; logits within {error:.1e} of the folder's"


if __name__ == "__main__":
    checks = {check.__name__: check for check in (smollm, families)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=checks, default=list(checks))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    sys.path[:1] = map(str, (options.source, Path(__file__).parents[1] / "tests"))
    sys.path.insert(0, str(options.source / "gguf-py"))  # which the converter needs
    logging.disable(logging.INFO)
    for name in options.models:
        for line in checks[name](options.source, options.folder):
            print(line, flush=True)

"""Compares our GGUF files and tokenizers with llama.cpp's, on published models.

python checks/gguf_files.py LLAMA_CPP_SOURCE FOLDER [--checks NAME...]

It needs what gguf_families.py needs, and llama-gguf-split on the PATH. FOLDER keeps llama.cpp's
files between runs.

  read          SmolLM2 in each type, from llama.cpp's converter and quantizer
  split         SmolLM2 in parts, from llama-gguf-split
  written       Our files of GPT-2, Pythia and SmolLM2, in llama.cpp
  vocabularies  The real tokenizers that llama.cpp tests itself with, read and written again
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import llama_cpp_runs as llama_cpp
import numpy as np
from gguf_families import converted, our_logits, use_converter

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.bench.models.llama_files import write_quantized
from tensorproof.files import replacing
from tensorproof.models import Model, convert, load
from tensorproof.models.formats.gguf.parts import open_files
from tensorproof.models.formats.gguf.tokenizer import KEY, GgufVocabulary
from tensorproof.models.formats.gguf.tokenizer_keys import tokenizer_keys
from tensorproof.models.formats.gguf.writer import write_file
from tensorproof.models.formats.source import open_source
from tensorproof.models.formats.tokenizer_files import copy_companions

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = ("openai-community/gpt2", "EleutherAI/pythia-70m", SMOLLM)
KINDS = ("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K_M", "Q6_K")
FORMS: dict[str, dict[str, Any]] = {name: {"dtype": name} for name in ("float32", "float16")}
FORMS |= {"bfloat16": {"dtype": "bfloat16"}, "8 bits": {"bits": 8}, "4 bits": {"bits": 4}}
VOCABULARIES = ["gpt-2", "llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4"]
VOCABULARIES += ["mpt", "refact", "starcoder"]
TEXT = "It's 1984: 12345 naïve cafés,\r\n\tthey'll say  猫 🦙<|im_end|> x  = 3.14159\n\n"
PROSE = (
    "The river rose for three days, and on the fourth the town moved its market up the hill. "
    "Nobody had planned it. The baker carried his trays, the others followed, and by noon "
    "there were stalls along the old wall where the goats used to graze."
)
SEPARATOR = "\n__ggml_vocab_test__\n"
QUESTION = "What is the capital of France?"


def llama_cpps_file(source: Path, folder: Path, kind: str, model: str = SMOLLM) -> Path:
    if not (path := folder / f"{model.partition('/')[2]}-{kind}.gguf").exists():
        config = open_source(model).find("config.json")
        assert config is not None
        with replacing(path) as draft:
            if "gpt2" in model:  # The converter stops at the masks in the published file.
                plain = import_module("transformers").AutoModelForCausalLM.from_pretrained(model)
                plain.save_pretrained(copy := draft.with_name("folder"))
                copy_companions(open_source(model), copy)
                converted(source, copy, draft, kind)
                shutil.rmtree(copy)
            elif kind in ("F32", "F16", "BF16"):
                converted(source, config.parent, draft, kind)
            else:
                write_quantized(llama_cpps_file(source, folder, "F16", model), draft, kind)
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


def read(source: Path, folder: Path) -> Iterator[str]:
    original = load(SMOLLM)
    prompt = original.chat().stream(TEXT).prompt_tokens
    for kind in KINDS:
        model = load(path := llama_cpps_file(source, folder, kind))
        types = compare_weights(path, model)
        assert vars(model.module)["sizes"] == vars(original.module)["sizes"]
        assert model.encode(TEXT) == original.encode(TEXT)
        assert model.chat().stream(TEXT).prompt_tokens == prompt
        answer = model.chat(temperature=0).stream(QUESTION, max_tokens=12)
        assert "Paris" in "".join(answer), answer.text
        yield f"SmolLM2 {kind}: {dict(types)} equal; ids equal; {answer.text!r}"


def split(source: Path, folder: Path) -> Iterator[str]:
    whole, ids = llama_cpps_file(source, folder, "Q4_K_M"), load(SMOLLM).encode(PROSE)
    for options in ("--split-max-tensors 100", "--split-max-size 40M --no-tensor-first-split"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = ["llama-gguf-split", *options.split(), str(whole), f"{scratch}/part"]
            subprocess.run(command, check=True, capture_output=True)
            parts = sorted(Path(scratch).iterdir())
            assert np.array_equal(our_logits(parts[0], ids), our_logits(whole, ids))
            convert(parts[0], joined := Path(scratch, "joined.gguf"))
            assert np.array_equal(llama_cpp.logits(joined, ids), llama_cpp.logits(whole, ids))
        yield f"{options}: {len(parts)} parts give the whole's logits, and joined in llama.cpp too"


def written(source: Path, folder: Path) -> Iterator[str]:
    """The mean KL of llama.cpp's logits from ours on the same file, and once it is widened."""
    for name in PUBLISHED:
        original, figures = load(name), []
        texts = [TEXT, PROSE, " \xe9  "]
        ids = [original.encode(text) for text in texts]
        for form, options in FORMS.items():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                convert(name, path := Path(scratch, "model.gguf"), device="cpu", **options)
                found, ends = llama_cpp.tokens(path, texts)
                assert found == ids == [*map(load(path).encode, texts)]
                assert {*original._generator.eos} <= {*ends}
                ours, theirs = our_logits(path, ids[1]), llama_cpp.logits(path, ids[1])
                wide = theirs
                if form != "float32":
                    wide = llama_cpp.logits(llama_cpp.widened(path), ids[1])
            if form == "float32":
                assert np.array_equal(ours, load(name, dtype=form)([ids[1]]).numpy()[0])
                peer = llama_cpp.logits(llama_cpps_file(source, folder, "F32", name), ids[1])
                figures.append(f"{np.abs(peer - theirs).max():g} from its converter's file")
            direct, exact = (llama_cpp.mean_kl(ours, found) for found in (theirs, wide))
            figures.append(f"{form} {direct:.0e} ({exact:.0e})")
        yield f"{name}: ids equal; {', '.join(figures)}"


class _Table(nn.Module):
    context = 8

    def __init__(self, size: int) -> None:
        self.vocab_size, self.embed = size, nn.Embedding(size, 1)

    def forward(self, ids: tp.Tensor) -> tp.Tensor:
        logits: tp.Tensor = self.embed(ids) @ self.embed.weight.T
        return logits


def vocabularies(source: Path, folder: Path) -> Iterator[str]:
    for name in VOCABULARIES:
        path = source / "models" / f"ggml-vocab-{name}.gguf"
        lines = Path(f"{path}.out").read_text().splitlines()
        texts = Path(f"{path}.inp").read_bytes().decode().split(SEPARATOR)[: len(lines)]
        # Without this key we compose to NFC where the model's folder does, and llama.cpp never.
        metadata = open_files(path).metadata.with_defaults({f"{KEY}normalizer.nfc": False})
        vocabulary = GgufVocabulary(metadata)
        tokenizer = vocabulary.tokenizer()
        bare = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        right = sum(own == [*map(int, line.split())] for own, line in zip(bare, lines, strict=True))
        marks = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        texts += [TEXT, *(f"a{mark}\n b {mark}c" for mark in marks[:40])]
        ours = [tokenizer.encode(text).ids for text in texts]
        theirs, ends = llama_cpp.tokens(path, texts)

        bos, eos = vocabulary.ids("bos"), vocabulary.ends()
        model = Model(
            _Table(len(vocabulary.tokens)),
            tokenizer,
            bos_token_id=bos[0] if bos else None,
            eos_token_id=list(eos),
        )
        same = [sum(map(list.__eq__, ours, theirs))]
        # Gemma 3 has the same kind of vocabulary, which is written with scores and no merges.
        for architecture in (metadata.values["general.architecture"], "gemma3"):
            keys = {"general.architecture": architecture}
            keys |= tokenizer_keys(model._as_checkpoint(), architecture)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                write_file(again := Path(scratch, "vocabulary.gguf"), keys, [])
                same.append(sum(map(list.__eq__, ours, llama_cpp.tokens(again, texts)[0])))
            if name != "gemma-4":
                break
        assert right == len(lines), name
        assert {*same} == {len(texts)}, (name, same, len(texts))
        html = {tokenizer.token_to_id("</s>")} if name.startswith("qwen") else set()
        assert {*eos} == {*ends} - html, (name, eos, ends)
        yield f"{name}: its {right} cases; {len(texts)} texts and {len(eos)} ends as in llama.cpp"


if __name__ == "__main__":
    checks = {check.__name__: check for check in (read, split, written, vocabularies)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    use_converter(options.source)
    for name in options.checks:
        for line in checks[name](options.source, options.folder):
            print(line, flush=True)

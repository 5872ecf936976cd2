"""Compares each family's GGUF path with llama.cpp and transformers, on a small random model.

python checks/gguf_families.py LLAMA_CPP_SOURCE [CASE...] [--set KEY=JSON...] [--keep FOLDER]

It needs llama-cpp-python, whose source package has llama.cpp under vendor/, sentencepiece, and the
`dev` extra. Each figure is a mean KL. The first four are from transformers in float64:

  read     our logits on the file of llama.cpp's converter
  theirs   llama.cpp's on that file, which shows how near it can come
  written  llama.cpp's on the file of our `convert`
  back     ours on that file
  8 bits   llama.cpp's on our file of Q8_0, from ours on it. It rounds its activations to 8 bits
  widened  the same after its quantizer has made float32 of that file, which rounds nothing
"""

import argparse
import json
import logging
import runpy
import sys
import tempfile
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp_runs as llama_cpp
import numpy as np
from numpy.typing import NDArray

from tensorproof import models
from tensorproof.models.families import BUILT_IN

VOCABULARY, TOKENS = 288, 50
EXACT, NEAR = 1e-7, 1e-5  # llama.cpp takes GELU from a table of float16
SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
SIZES |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512}
SIZES |= {"bos_token_id": 258, "eos_token_id": 258, "pad_token_id": 258}
MLP = {"intermediate_size": 160}
GROUPED = MLP | {"num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
SHARPENING = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
WINDOW = {"sliding_window": 7}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.1, 1.3, 1.5, 2, 3], "long_factor": [1, 2, 3, 5, 8, 9]}
LOCAL_AND_GLOBAL = ["sliding_attention", "sliding_attention", "full_attention"]
GEMMA4: dict[str, Any] = GROUPED | WINDOW
GEMMA4 |= {"head_dim": 16, "global_head_dim": 32, "num_hidden_layers": 6}
GEMMA4 |= {"layer_types": 2 * LOCAL_AND_GLOBAL, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4 |= {"final_logit_softcapping": 30.0}
QWEN3_5: dict[str, Any] = {"num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 4}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "mtp_num_hidden_layers": 1}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN3_5 |= {"rope_parameters": {"rope_theta": 500.0, "mrope_section": [2, 1, 1]}}
# By a family's name, and after a colon what sets the case apart.
CASES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_ctx": 512},
    "gpt_neox": MLP,
    "llama": GROUPED | {"rope_parameters": LLAMA3},
    "llama:biases": GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 32},
    "qwen3:yarn": GROUPED | {"head_dim": 32, "rope_parameters": YARN},
    "mistral": GROUPED | {"head_dim": 32, "sliding_window": None},
    "ministral3": GROUPED
    | {"head_dim": 32}
    | {"rope_parameters": YARN | SHARPENING | {"original_max_position_embeddings": 16}},
    "phi3": GROUPED | {"original_max_position_embeddings": 512},
    "phi3:longrope": GROUPED
    | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    "smollm3": GROUPED | {"num_hidden_layers": 5},
    "gemma3_text": GROUPED
    | WINDOW
    | {"head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 7},
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    "gemma4_text:experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64},
    "qwen3_moe": GROUPED
    | {"head_dim": 32, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    | {"norm_topk_prob": True},
    "gpt_oss": GROUPED
    | WINDOW
    | {"head_dim": 32, "num_local_experts": 5, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "qwen3_5_text": QWEN3_5 | MLP,
    "qwen3_5_moe_text": QWEN3_5
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    # Few layers, since activations in 8 bits change some tokens' experts in each.
    | {"shared_expert_intermediate_size": 96, "num_hidden_layers": 2}
    | {"layer_types": ["linear_attention", "full_attention"]},
}


def random_model(kind: str, options: dict[str, Any], folder: Path) -> None:
    torch, transformers = import_module("torch"), import_module("transformers")
    tokenizers = import_module("tokenizers")
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SIZES | options)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # Gains and biases too, so that a lost one shows.
        parameter.data += 0.1 * torch.randn(parameter.shape)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # At its first values, a state hardly outlasts a token.
            parameter.data -= 4
    model.save_pretrained(folder)
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
    pairs = tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [("t", "h"), ("th", "e")])
    tokenizer = tokenizers.Tokenizer(pairs)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    others = (f"<|{i}|>" for i in range(len(symbols) + 1, VOCABULARY))
    tokenizer.add_special_tokens(["<|endoftext|>", *others])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def converted(source: Path, model: Path, path: Path, kind: str = "F32", pre: str = "") -> Path:
    """By llama.cpp's converter. With `pre`, it takes the tokenizer for byte pairs of that name."""
    script, conversion = str(source / "convert_hf_to_gguf.py"), import_module("conversion")
    neox = import_module("transformers").GPTNeoXConfig
    to_dict = neox.to_dict
    arguments = [script, str(model), "--outfile", str(path), "--outtype", kind.lower()]
    with ExitStack() as patches:
        patch = patches.enter_context
        patch(mock.patch.object(sys, "argv", arguments))
        # The converter asks for a key of transformers 4, which 5 drops.
        patch(mock.patch.object(neox, "to_dict", lambda c: to_dict(c) | {"rotary_pct": 0.25}))
        if pre:  # It knows only the published tokenizers, and expects each family's own.
            [architecture] = json.loads((model / "config.json").read_text())["architectures"]
            writer = conversion.get_model_class(architecture)
            patch(mock.patch.object(writer, "set_vocab", writer._set_vocab_gpt2))
            patch(mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=pre))
        runpy.run_path(script, run_name="__main__")
    return path


def reference_logits(folder: Path | str, ids: list[int]) -> NDArray[np.float64]:
    torch, transformers = import_module("torch"), import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.inference_mode():
        found: NDArray[np.float64] = model(torch.tensor([ids])).logits[0].numpy()
    return found


def our_logits(path: Path, ids: list[int]) -> NDArray[Any]:
    return np.asarray(models.load(path, "cpu")([ids]).numpy()[0])


def compare(source: Path, kind: str, options: dict[str, Any], folder: Path) -> dict[str, float]:
    random_model(kind, options, made := folder / "model")
    ids = np.random.default_rng(0).integers(0, VOCABULARY, TOKENS).tolist()
    expected = reference_logits(made, ids)
    theirs = converted(source, made, folder / "theirs.gguf", pre="gpt-2")
    figures = {"read": llama_cpp.mean_kl(expected, our_logits(theirs, ids))}
    figures["theirs"] = llama_cpp.mean_kl(expected, llama_cpp.logits(theirs, ids))
    models.convert(made, ours := folder / "ours.gguf", device="cpu")
    figures["written"] = llama_cpp.mean_kl(expected, llama_cpp.logits(ours, ids))
    figures["back"] = llama_cpp.mean_kl(expected, our_logits(ours, ids))
    models.convert(made, narrow := folder / "8.gguf", bits=8, device="cpu")
    for name, path in (("8 bits", narrow), ("widened", llama_cpp.widened(narrow))):
        figures[name] = llama_cpp.mean_kl(our_logits(narrow, ids), llama_cpp.logits(path, ids))
    return figures


def use_converter(source: Path) -> None:
    sys.path[:0] = map(str, (source / "gguf-py", source))
    logging.disable(logging.WARNING)
    import_module("transformers").logging.disable_progress_bar()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="in each config")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new one, for the files")
    options = parser.parse_intermixed_args()
    changes = {key: json.loads(text) for key, text in (s.split("=", 1) for s in options.set)}
    use_converter(options.source)
    limits = {"read": EXACT, "theirs": np.inf, "written": NEAR, "back": EXACT, "8 bits": np.inf}
    limits["widened"] = NEAR
    print(f"| Case | {' | '.join(limits)} |\n|---|{'---|' * len(limits)}")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases or [c for c in CASES if c.partition(":")[0] in BUILT_IN]:
            (folder := (options.keep or Path(scratch)) / case).mkdir(parents=True)
            try:
                kind = case.partition(":")[0]
                figures = compare(options.source, kind, CASES[case] | changes, folder)
            except Exception:
                print(f"| {case} | FAILED |\n{traceback.format_exc()}", flush=True)
                failures += 1
                continue
            over = {name for name, figure in figures.items() if not figure <= limits[name]}
            cells = (f"{kl:.0e}" + " FAILED" * (name in over) for name, kl in figures.items())
            print(f"| {case} | {' | '.join(cells)} |", flush=True)
            failures += bool(over)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main()))

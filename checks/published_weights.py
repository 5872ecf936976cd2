"""Compares a published model with transformers in float64, in little more memory than its files.

python checks/published_weights.py HuggingFaceTB/SmolLM3-3B

It needs the `dev` extra. The text is a question in its chat template, and our greedy answer.
transformers keeps the weights as stored, and widens those of one layer at a time.
"""

import argparse
import gc
import sys
from importlib import import_module
from typing import Any

import numpy as np
from llama_cpp_runs import mean_kl
from numpy.typing import NDArray

from tensorproof import kernels as tp
from tensorproof import models
from tensorproof.models.generation.decoder import Decoder

QUESTION = [{"role": "user", "content": "Why is the sea salty? Answer in two sentences."}]
MOST_KL = 1e-7


def reference_logits(name: str, ids: list[int]) -> NDArray[np.float64]:
    torch, transformers = import_module("torch"), import_module("transformers")

    def widened(value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter):
            return value.data.double()
        return torch.float64 if value is torch.float32 else value

    class InFloat64(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        """transformers takes its norms, angles and softmaxes in float32, whatever the dtype."""

        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            call = torch.Tensor.double if call is torch.Tensor.float else call
            return call(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})

    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", experts_implementation="eager"
    )
    with InFloat64(), torch.no_grad():
        logits: NDArray[np.float64] = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    assert logits.dtype == np.float64
    return logits


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=24, help="of the answer")
    options = parser.parse_args()
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    model = models.load(options.model, options.device)
    is_same_prompt = model._generator.template({}).prompt(QUESTION) == ids
    decoder, prompt, steps = Decoder(model._model, len(ids) + options.tokens), len(ids), []
    for _ in range(options.tokens):
        new = tp.asarray([ids[decoder.length :]], device=model.device)
        steps.append(decoder.feed(new).numpy()[0])
        ids.append(int(steps[-1].argmax()))
    whole = model([ids[:-1]]).numpy()[0]
    print(
        f"{prompt} tokens, {'as' if is_same_prompt else 'NOT as'} transformers has them, and then"
    )
    print(repr(model.decode(ids[prompt:])), flush=True)
    del model, decoder
    gc.collect()
    expected = reference_logits(options.model, ids[:-1])
    figures = mean_kl(expected, whole), mean_kl(expected[prompt - 1 :], np.stack(steps))
    print("Mean KL: {:.0e} whole, {:.0e} token by token".format(*figures))
    return is_same_prompt and max(figures) < MOST_KL


if __name__ == "__main__":
    sys.exit(not main())

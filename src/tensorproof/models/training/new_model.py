"""A new model of some family and size, and the files in which others expect it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorproof import kernels as tp
from tensorproof.models.config import Config, parameter_shapes
from tensorproof.models.families import FAMILIES
from tensorproof.models.families.family import MOST_LAYERS
from tensorproof.models.formats import microgpt
from tensorproof.models.formats.folder import GENERATION_FILE
from tensorproof.models.formats.shards import WEIGHTS_FILE
from tensorproof.models.formats.source import CONFIG_FILE
from tensorproof.models.formats.tokenizer_files import write_tokenizer
from tensorproof.models.gpt import GPT
from tensorproof.models.saving import stored_tensors
from tensorproof.models.settings import Settings
from tensorproof.models.text.encoding import TOKENIZER_FILE
from tensorproof.models.training.hyperparameters import Recipe, require_within
from tensorproof.models.training.initial import new_gpt
from tensorproof.models.training.new_tokenizer import Vocabulary
from tensorproof.models.training.ranks import Tensors
from tensorproof.serialization.writer import Entry, write_safetensors

MICROGPT = "microgpt"
MICROGPT_RECIPE = Recipe(
    steps=1000,
    batch=1,
    rate=0.01,
    warmup=0,
    schedule="linear",
    final_share=0,
    beta1=0.85,
    decay=0,
    clip=0,
)
# The class of each family in transformers.
ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_GATED = ("llama", "qwen2", "qwen3")
LARGEST_SIZE = 2**24
# Past this, each checkpoint would spend seconds on microgpt's weights.json.
MOST_IN_JSON = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Design:
    family: str
    layers: int
    heads: int
    width: int
    context: int
    key_heads: int | None = None
    mlp_width: int | None = None

    def __post_init__(self) -> None:
        if self.family not in (names := (*ARCHITECTURES, MICROGPT)):
            raise ValueError(f"the family is one of {', '.join(names)}, not {self.family!r}")
        require_within("layers", self.layers, 1, MOST_LAYERS)
        for name in ("heads", "width", "context", "key_heads", "mlp_width"):
            if (size := getattr(self, name)) is not None:
                require_within(name, size, 1, LARGEST_SIZE)
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}")
        if self.key_heads not in (None, self.heads) and self.family not in _GATED:
            raise ValueError(f"--key-heads needs one of the families {', '.join(_GATED)}")
        if self.heads % (self.key_heads or 1):
            raise ValueError(f"{self.key_heads} key heads do not divide the {self.heads} heads")
        if self.family == MICROGPT and self.mlp_width not in (None, 4 * self.width):
            raise ValueError("microgpt's MLP is always four times as wide as the model")
        # Rotary positions turn pairs: of a whole head, or in GPT-NeoX of a quarter.
        unit = 8 if self.family == "gpt_neox" else 2 if self.family in _GATED else 1
        if self.width // self.heads % unit:
            raise ValueError(f"{self.family} needs a width that is {unit} x heads x a whole number")

    def settings(self, vocabulary: Vocabulary) -> dict[str, Any]:
        """The contents of config.json, or of microgpt's meta.json."""
        values: dict[str, Any] = {"vocab_size": vocabulary.size}
        short = {"n_embd": self.width, "n_head": self.heads, "n_layer": self.layers}
        if self.family == MICROGPT:
            values |= short | {"block_size": self.context}
            if vocabulary.characters is not None:
                values["chars"] = vocabulary.characters
            return values | (
                {"special_tokens": microgpt.CHAT_TOKENS} if vocabulary.template else {}
            )
        values |= {"architectures": [ARCHITECTURES[self.family]], "model_type": self.family}
        values |= {"tie_word_embeddings": True, **_token_ids(vocabulary)}
        if self.family == "gpt2":
            values |= short | {"n_positions": self.context, "n_inner": self.mlp_width}
            no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
            return values | no_dropout | {"activation_function": "gelu"}
        # A gated MLP has three matrices, and at 8/3 of the width as many weights as two at 4.
        usual = 32 * -(-self.width // 12) if self.family in _GATED else 4 * self.width
        values |= {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width or usual,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
        }
        if self.family in _GATED:
            values["num_key_value_heads"] = self.key_heads or self.heads
            values["head_dim"] = self.width // self.heads
        return values

    def config(self, vocabulary: Vocabulary) -> Config:
        """Read from the settings as a load will, so that the two cannot differ."""
        read = (
            microgpt.read_config if self.family == MICROGPT else FAMILIES[self.family].read_config
        )
        return read(Settings(Path(self.family), self.settings(vocabulary)))

    def new_gpt(self, vocabulary: Vocabulary, device: str, seed: int, compute: tp.DType) -> GPT:
        config = self.config(vocabulary)
        if self.family == MICROGPT:
            return new_gpt(config, device, seed, spread=0.08, by_depth=False, compute=compute)
        if self.family == "gpt2":  # as nanoGPT; the folder gets zeros, which GPT-2 cannot lack
            config = replace(config, biases=frozenset())
        return new_gpt(config, device, seed, compute=compute)

    def write(self, vocabulary: Vocabulary, parameters: Tensors, folder: Path) -> None:
        settings, config = self.settings(vocabulary), self.config(vocabulary)
        sample = parameters["tokens.weight"]
        if self.family == MICROGPT:
            as_json = sum(weight.size for weight in parameters.values()) <= MOST_IN_JSON
            microgpt.write_microgpt(folder, settings, parameters, as_json=as_json)
            if vocabulary.characters is None:
                (folder / TOKENIZER_FILE).write_bytes(vocabulary.tokenizer.to_str().encode())
            return
        zeros = {
            name: tp.zeros(shape, sample.dtype, sample.device)
            for name, shape in parameter_shapes(config).items()
            if name not in parameters
        }
        stored = stored_tensors(FAMILIES[self.family], config, parameters | zeros)
        write_safetensors(folder / WEIGHTS_FILE, [Entry.of(*pair) for pair in stored.items()])
        settings["dtype"] = sample.dtype.name
        for name, values in ((CONFIG_FILE, settings), (GENERATION_FILE, _token_ids(vocabulary))):
            (folder / name).write_text(json.dumps(values, indent=2) + "\n")
        write_tokenizer(
            folder,
            vocabulary.tokenizer,
            vocabulary.special,
            vocabulary.template,
            model_type=self.family,
            context=self.context,
        )


def _token_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    eos = vocabulary.eos
    return {
        "bos_token_id": vocabulary.bos,
        "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
    }

"""What a family needs to say how llama.cpp stores it. Reading and writing both follow from that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorproof.models.families.gguf_options import GgufOptions as GgufOptions

Order: TypeAlias = NDArray[np.intp]
"""For each row or column in the file, which of the module's it is."""


def swapped(first: int, second: int, width: int = 1, *, times: int = 1, after: int = 0) -> Order:
    """The module's [times, first, second, width] as [times, second, first, width].

    `after` rows come before those, and stay where they are.
    """
    moved = np.arange(times * first * second * width).reshape(times, first, second, width)
    return np.concatenate([np.arange(after), after + moved.swapaxes(1, 2).reshape(-1)])


class Values(NamedTuple):
    """A change of each number, which is made in float64. The file holds float32."""

    to_file: Callable[[NDArray[np.float64]], NDArray[np.float64]]
    from_file: Callable[[NDArray[np.float64]], NDArray[np.float64]]


PLUS_ONE = Values(lambda gain: gain + 1, lambda stored: stored - 1)
MINUS_EXP = Values(lambda log: -np.exp(log), lambda stored: np.log(-stored))


@dataclass(frozen=True)
class Stored:
    """A layer or a parameter that llama.cpp holds in another form than the module.

    A row is what gives one output: of a matrix, of each expert's matrix, or a number of a bias.

    Attributes:
        name: llama.cpp's. With several, each has an equal share of the rows.
        rows, columns: Their order in the file, from the module that holds the layer or parameter.
        interleaved: The several names take a row each in turn, and not one share after another.
        values: How each number differs.
        squeezed: The file lacks the axes of length one.
    """

    name: str | tuple[str, ...]
    rows: Callable[[Any], Order] | None = None
    columns: Callable[[Any], Order] | None = None
    interleaved: bool = False
    values: Values | None = None
    squeezed: bool = False


def _no_keys(module: object) -> Mapping[str, object]:
    return {}


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp stores a family.

    Attributes:
        architecture: llama.cpp's name for it.
        config: The values of config.json, from the file's metadata.
        names: From the end of a layer's name to llama.cpp's, which in a block follows "blk.N.".
            Or from the end of a parameter's name to all of llama.cpp's. The longest end counts.
        metadata: For writing, the keys that `config` reads and that the module's `sizes`, norms
            and attention layers do not show. None leaves one out. It raises a ValueError for an
            option that llama.cpp would read and ignore.
        activation_key: The config's key for the activation function.
        claims: Whether a file is of this family, if another has the same architecture.
    """

    architecture: str
    config: Callable[[GgufOptions], Mapping[str, object]]
    names: Mapping[str, str | Stored]
    metadata: Callable[[Any], Mapping[str, object]] = _no_keys
    activation_key: str = "hidden_act"
    claims: Callable[[GgufOptions], bool] | None = None


def _paired(heads: Callable[[Any], int]) -> Callable[[Any], Order]:
    """llama.cpp turns a Llama's neighbouring features together, and we a head's two halves."""
    return lambda attention: swapped(2, attention.attend.head_dim // 2, times=heads(attention))


USUAL_NAMES: dict[str, str | Stored] = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
"""For the names that most of transformers' models have."""
PAIRED_NAMES = USUAL_NAMES | {
    "q_proj": Stored("attn_q", rows=_paired(lambda attention: attention.num_heads)),
    "k_proj": Stored("attn_k", rows=_paired(lambda attention: attention.attend.num_kv_heads)),
}
"""For an architecture whose rotary positions turn neighbours in llama.cpp."""

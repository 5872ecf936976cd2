"""The public face of a loaded checkpoint."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorproof import kernels as tp
from tensorproof.models.checkpoint import Checkpoint
from tensorproof.models.config import parameter_shapes
from tensorproof.models.generation import Generation
from tensorproof.models.gpt import GPT
from tensorproof.models.sampling import Sampler, check_integer
from tensorproof.models.text import TOKENIZER_FILE, Detokenizer, encode

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_MAX_TOKENS = 128


class Model:
    """A GPT with its tokenizer. `load` makes one."""

    def __init__(self, checkpoint: Checkpoint, gpt: GPT, tokenizer: "Tokenizer | None") -> None:
        self._checkpoint = checkpoint
        self._gpt = gpt
        self._tokenizer = tokenizer

    def __repr__(self) -> str:
        count = sum(map(math.prod, parameter_shapes(self._gpt.config).values()))
        return f"<Model {self._checkpoint.name}: {count:,} parameters on {self.device}>"

    @property
    def device(self) -> str:
        return self._gpt.device

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have together."""
        return self._gpt.config.context

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`."""
        return encode(self._required_tokenizer(), text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of token ids, without special tokens."""
        tokens = list(ids)
        for token in tokens:
            check_integer("a token id", token, 0, self._gpt.config.vocab_size - 1)
        text: str = self._required_tokenizer().decode([int(token) for token in tokens])
        return text

    def _required_tokenizer(self) -> "Tokenizer":
        if self._tokenizer is None:
            raise FileNotFoundError(
                f"{self._checkpoint.name} has no {TOKENIZER_FILE}, so it cannot read or write text"
            )
        return self._tokenizer

    def __call__(self, ids: Any) -> tp.Tensor:
        """Logits [batch, time, vocabulary] for ids [batch, time]: a tensor, array or list."""
        if isinstance(ids, tp.Tensor):
            tensor = ids.to(self.device)
        else:
            tensor = tp.asarray(ids, device=self.device)
        if tensor.ndim != 2:
            raise ValueError(f"ids must have the shape [batch, time], not {list(tensor.shape)}")
        if not tensor.dtype.is_integer:
            raise TypeError(f"ids must be integers, not {tensor.dtype.name}")
        self._check_fits("the input", tensor.shape[1])
        return self._gpt(tensor)

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """The text that follows `prompt`, without the prompt.

        It ends at the end-of-text token, after `max_tokens` or where the context is full.
        `temperature=0` is greedy. `top_k` keeps the likeliest tokens, and `top_p` then the fewest
        of those that hold that share of their probability. A `seed` makes the draws repeat.
        """
        pieces = self.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        return "".join(pieces)

    def stream(
        self,
        prompt: str,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Generation:
        """As `generate`, but an iterator over the text as it is written."""
        check_integer("max_tokens", max_tokens, 0)
        sampler = Sampler(self.device, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        ids = self.encode(prompt) or self._opening()
        self._check_fits("the prompt", len(ids))
        if max(ids) >= self._gpt.config.vocab_size:
            raise ValueError(
                f"the tokenizer gave the id {max(ids)}, but the model has only "
                f"{self._gpt.config.vocab_size} tokens"
            )
        return Generation(
            self._gpt,
            ids,
            max_tokens=int(max_tokens),
            sampler=sampler,
            detokenizer=Detokenizer(self._required_tokenizer(), ids),
            eos=self._checkpoint.eos,
        )

    def _opening(self) -> list[int]:
        """What stands for an empty prompt: the token that comes before a document."""
        for token in (*self._checkpoint.bos, *self._checkpoint.eos):
            if 0 <= token < self._gpt.config.vocab_size:
                return [token]
        raise ValueError("the prompt is empty, and the model has no bos_token_id to begin with")

    def _check_fits(self, what: str, tokens: int) -> None:
        if tokens > self.context:
            raise ValueError(
                f"{what} has {tokens} tokens, but the model's context holds {self.context}"
            )

"""What a caller may ask of a generation."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from tensorproof.kernels.convert import TensorLike
from tensorproof.models.generation.constraints import Grammar, grammar_of
from tensorproof.models.generation.drafts import Draft, DraftModel, draft_of
from tensorproof.models.generation.penalties import Penalties
from tensorproof.models.generation.sampling import (
    LARGEST,
    SMALLEST,
    Sampler,
    check_integer,
    check_number,
    check_settings,
)
from tensorproof.models.text.conversations import function_of, take_variables
from tensorproof.models.text.encoding import check_text

DEFAULT_MAX_TOKENS = 128
# For a text that has an end of its own: an answer in a chat, or what a grammar describes.
DEFAULT_MAX_TOKENS_TO_AN_END = 1024
# Each is a Python object for each token. `model(ids)` gives a whole distribution.
MOST_ALTERNATIVES = 1024
# Times any count of tokens, it stays within float32.
LARGEST_PENALTY = 1e20


class Options(TypedDict, total=False):
    """A text ends at an end-of-text token, or where the context is full, or as these say.

    Attributes:
        max_tokens: The most new tokens: 128, or 1,024 for an answer or under a constraint.
        logit_bias: Added to the logits, by token id. -inf bans a token.
        repetition_penalty: Then divides the positive logit of each token in the prompt or the
            text, and multiplies a negative one.
        presence_penalty: Then is subtracted from the logit of each token in the text.
        frequency_penalty: Likewise, for each time that it is there.
        temperature: Then divides the logits. 0 is greedy.
        top_k: Then keeps this many of the likeliest tokens.
        top_p: Then keeps the fewest of those that hold this share of their probability.
        min_p: Then keeps those that have this share of the likeliest one's probability.
        seed: Makes the draws repeat.
        stop: A string, or several. The text ends before the first to appear.
        eos_token_id: The token that ends the text, or several or none, in place of the usual.
        skip_special_tokens: Leaves those out of the text. By default they stay only in an answer
            whose tool calls or reasoning may need them.
        logprobs: Asks for each token's log-probability, with this many alternatives.
        prompt_logprobs: Likewise, for the prompt's tokens.
        json_schema: A dict. The text is JSON that meets it, or else ValueError is raised.
        free_whitespace: Lets the model lay that JSON out, in place of ", " and ": ".
        regex: A regular expression that the whole text matches.
        grammar: A grammar in Lark or GBNF that the text follows.
        tools: The JSON schemas of the functions that an answer may call.
        chat_template_kwargs: Variables for the chat template, such as enable_thinking.
        prompt_lookup: Guesses that the text repeats a part of the prompt or of itself, and checks
            several guesses in one step. That is quicker for copying and editing.
        draft: A smaller `Model` with the same vocabulary, which makes such guesses.
    """

    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    eos_token_id: int | Sequence[int] | None
    skip_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, object] | None
    regex: str | None
    grammar: str | None
    free_whitespace: bool
    tools: Sequence[Mapping[str, object]] | None
    chat_template_kwargs: Mapping[str, object] | None
    prompt_lookup: bool
    draft: DraftModel | None


class PromptOptions(Options, total=False):
    """Where a prompt may be padded token ids."""

    attention_mask: TensorLike | None


class Request(NamedTuple):
    """`Options`, checked. What is None depends on the model or on the prompt."""

    max_tokens: int | None
    draw: Mapping[str, Any]  # for the sampler
    seed: int | None
    penalties: Penalties
    stops: tuple[str, ...]
    eos: tuple[int, ...] | None
    skips_special: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    grammar: Grammar | None
    variables: Mapping[str, Any]  # for a chat template, tools included
    looks_up: bool
    draft: Draft | None

    @classmethod
    def of(cls, options: Options) -> "Request":
        given: dict[str, Any] = dict(options)
        for name in given:
            if name not in Options.__annotations__:
                known = ", ".join(Options.__annotations__)
                raise TypeError(f"there is no option {name!r}; the options are {known}")
        draw: dict[str, Any] = {
            n: given[n] for n in ("temperature", "top_k", "top_p", "min_p") if n in given
        }
        check_settings(**draw, seed=given.get("seed"))
        stops = _stops(given.get("stop"))
        grammar = grammar_of(
            given.get("json_schema"),
            given.get("regex"),
            given.get("grammar"),
            given.get("free_whitespace", False),
        )
        if grammar and stops:
            raise ValueError(f"a stop string could cut short what {grammar.what} describes")
        if not isinstance(skips := given.get("skip_special_tokens"), bool | None):
            raise TypeError(f"skip_special_tokens must be True or False, not {skips!r}")
        if not isinstance(looks_up := given.get("prompt_lookup", False), bool):
            raise TypeError(f"prompt_lookup must be True or False, not {looks_up!r}")
        eos = given.get("eos_token_id")
        return cls(
            _count(given, "max_tokens"),
            draw,
            given.get("seed"),
            _penalties(given),
            stops,
            None if eos is None else as_ids("eos_token_id", eos),
            skips,
            _count(given, "logprobs", MOST_ALTERNATIVES),
            _count(given, "prompt_logprobs", MOST_ALTERNATIVES),
            grammar,
            variables_in(given),
            looks_up,
            draft_of(given.get("draft")),
        )

    @property
    def speculates(self) -> bool:
        return self.looks_up or self.draft is not None

    def check_ids(self, vocab_size: int) -> None:
        for name, ids in (("logit_bias", self.penalties.bias), ("eos_token_id", self.eos or ())):
            if (last := max(ids, default=0)) >= vocab_size:
                raise ValueError(
                    f"{name} has the id {last}, but the model has only {vocab_size} tokens"
                )

    def most_tokens(self, is_answer: bool) -> int:
        if self.max_tokens is not None:
            return self.max_tokens
        return DEFAULT_MAX_TOKENS_TO_AN_END if self.grammar or is_answer else DEFAULT_MAX_TOKENS

    def sampler(self, device: str) -> Sampler:
        return Sampler(device, **self.draw, seed=self.seed)


def refuse_logprobs(options: Options, method: str, others: str) -> None:
    if options.get("logprobs") is not None or options.get("prompt_logprobs") is not None:
        raise TypeError(f"`{method}` gives only text; for log-probabilities use {others}")


def variables_in(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes a template's variables out of some options, or out of a prompt's own object."""
    if isinstance(tools := fields.get("tools"), list | tuple) and any(map(callable, tools)):
        raise TypeError("a tool is the JSON schema of a function, and not the function itself")
    variables = take_variables(fields)
    for number, tool in enumerate(variables.get("tools", ()), 1):
        function = function_of(tool) if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not name or not isinstance(name, str):
            raise ValueError(f'tool {number} has no "name"')
    return variables


def as_ids(name: str, value: object) -> tuple[int, ...]:
    """From one id, or from several."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    ids: tuple[Any, ...] = tuple(value) if is_several else (value,)  # type: ignore[arg-type]
    for token in ids:
        check_integer(name, token, 0)
    return tuple(map(int, ids))


def _count(given: Mapping[str, Any], name: str, most: float = math.inf) -> int | None:
    if (value := given.get(name)) is None:
        return None
    if isinstance(value, bool) and name.endswith("logprobs"):
        raise TypeError(f"{name} is the number of alternatives, not {value}; 0 gives none")
    check_integer(name, value, 0, most)
    return int(value)


def _penalties(given: Mapping[str, Any]) -> Penalties:
    repetition = given.get("repetition_penalty", 1.0)
    check_number("repetition_penalty", repetition)
    if not 0 < repetition < math.inf:
        raise ValueError(
            f"repetition_penalty must be finite and above 0, not {repetition}; 1 is no penalty"
        )
    deductions = []
    for name in ("presence_penalty", "frequency_penalty"):
        check_number(name, value := given.get(name, 0.0))
        if not -math.inf < value < math.inf:
            raise ValueError(f"{name} must be finite, not {value}")
        deductions.append(_within(value, LARGEST_PENALTY))
    factor = max(_within(repetition, LARGEST), SMALLEST)
    return Penalties(_bias(given.get("logit_bias")), factor, *deductions)


def _within(value: Any, largest: float) -> float:
    """Beyond it, a setting would draw the same tokens."""
    return float(max(-largest, min(value if isinstance(value, int) else float(value), largest)))


def _bias(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"logit_bias must map token ids to numbers, not be a {type(given).__name__}"
        )
    biases: dict[int, float] = {}
    for key, value in (given or {}).items():
        # The keys of JSON are text.
        token = int(key) if isinstance(key, str) and key.isascii() and key.isdigit() else key
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or int(token) < 0:
            raise ValueError(f"the keys of logit_bias must be token ids, not {key!r}")
        check_number(f"logit_bias[{key}]", value)
        if not value < math.inf:
            raise ValueError(f"logit_bias[{key}] must be finite, or -inf to ban it, not {value}")
        if int(token) in biases:
            raise ValueError(f"logit_bias has the id {token} twice")
        biases[int(token)] = -math.inf if value == -math.inf else _within(value, LARGEST)
    return biases


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    for text in stops:
        check_text(text, "a stop string")
        if not text:
            raise ValueError("a stop string cannot be empty")
    return stops

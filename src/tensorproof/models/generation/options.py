"""What a caller may ask of a generation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from tensorproof.models.generation.constraints import Grammar, grammar_of
from tensorproof.models.generation.sampling import Sampler, check_integer, check_settings
from tensorproof.models.text.encoding import check_text

DEFAULT_MAX_TOKENS = 128
# For a text that has an end of its own: an answer in a chat, or what a grammar describes.
DEFAULT_MAX_TOKENS_TO_AN_END = 1024


class Options(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, object] | None
    regex: str | None
    grammar: str | None
    free_whitespace: bool


class Request(NamedTuple):
    """`Options`, checked and with their defaults."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    stops: tuple[str, ...]
    grammar: Grammar | None

    @classmethod
    def of(cls, options: Options, *, has_end: bool = False) -> "Request":
        for name in options:
            if name not in Options.__annotations__:
                known = ", ".join(Options.__annotations__)
                raise TypeError(f"there is no option {name!r}; the options are {known}")
        settings = (
            options.get("temperature", 1.0),
            options.get("top_k"),
            options.get("top_p", 1.0),
            options.get("seed"),
        )
        check_settings(*settings)
        stops = _stops(options.get("stop"))
        grammar = grammar_of(
            options.get("json_schema"),
            options.get("regex"),
            options.get("grammar"),
            options.get("free_whitespace", False),
        )
        if grammar and stops:
            raise ValueError(f"a stop string could cut short what {grammar.what} describes")
        max_tokens = options.get("max_tokens")
        if max_tokens is None:
            max_tokens = DEFAULT_MAX_TOKENS_TO_AN_END if grammar or has_end else DEFAULT_MAX_TOKENS
        check_integer("max_tokens", max_tokens, 0)
        return cls(int(max_tokens), *settings, stops, grammar)

    def sampler(self, device: str) -> Sampler:
        return Sampler(
            device, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, seed=self.seed
        )


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    for text in stops:
        check_text(text, "a stop string")
        if not text:
            raise ValueError("a stop string cannot be empty")
    return stops

"""Checked access to the values of a config.json."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

MOST_LAYERS = 10_000

# In an unknown key, these words speak of the computation, and those of where a model came from.
_OF_COMPUTATION = re.compile(
    r"act(ivation)?|alibi|alpha|att(entio)?n|bias(es)?|cap|causal|clamp|clip|dim|dora|embed\w*|"
    r"eps(ilon)?|experts?|factor|ffn|fn|gate\w*|\w*glu|\w*[erx]lu|heads?|hidden|impl\w*|"
    r"layers?|logits?|lora|mask|mlp|moe|modules?|multiplier|\w*norm\w*|parallel|"
    r"pos(ition\w*)?|q?kv?|quant\w*|rank|residual|\w*rope|rotary|scal\w+|soft\w*(cap\w*|max)|"
    r"sparse|tied?|type|use|variant|weights?|window|arch\w*|mode|style|pattern"
)
_OF_PROVENANCE = re.compile(
    r"authors?|citation|comments?|commit|created?|creators?|data(sets?)?|date|description|"
    r"developers?|epochs?|eval\w*|finetun\w+|info|languages?|license|loss|metadata|modified|"
    r"notes?|published|released?|seed|tags?|time(stamp)?|train\w*|updated|year"
)


def is_note(key: str, value: object) -> bool:
    """Whether an unknown key only describes a model: it is text, or is named as a record is.

    An unknown switch or number may be another program's option, whatever it is called.
    """
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower())
    if any(map(_OF_COMPUTATION.fullmatch, words)):
        return False
    if any(map(_OF_PROVENANCE.fullmatch, words)):
        return True
    texts = value if isinstance(value, list) else [value]
    return all(type(text) is str and not _OF_COMPUTATION.fullmatch(text.lower()) for text in texts)


class Config:
    """Each reader returns a usable value, or raises an error that names the file and the key.

    A reader without a default needs its key.
    """

    def __init__(self, path: Path, values: Mapping[str, Any], within: str = "") -> None:
        self.path = path
        self.values = values
        self._within = within
        self._heeded: set[str] = set()

    @property
    def is_section(self) -> bool:
        return bool(self._within)

    def get(self, key: str, default: object = None) -> Any:
        self._heeded.add(key)
        return self.values.get(key, default)

    def section(self, key: str) -> "Config":
        """The object under `key`, which is empty if that is missing or null."""
        values = self.get(key) or {}
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Config(self.path, values, f"{self._within}{key}.")

    def with_defaults(self, defaults: Mapping[str, object]) -> "Config":
        filled = Config(self.path, {**defaults, **self.values}, self._within)
        filled._heeded = self._heeded
        return filled

    def with_values(self, values: Mapping[str, object]) -> "Config":
        changed = self.with_defaults({})
        changed.values = {**self.values, **values}
        return changed

    def invalid(self, key: str, needed: str) -> ValueError:
        found = json.dumps(self.values[key]) if key in self.values else "missing"
        return ValueError(f"{self.path}: {self._within}{key} must be {needed}, but is {found}")

    def size(self, key: str, default: int | None = None, *, at_most: int = 2**31) -> int:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not 0 < value <= at_most:
            raise self.invalid(key, f"an integer from 1 to {at_most}")
        return value

    def count(self, key: str, default: int = 0) -> int:
        """As `size`, but it may be zero."""
        value = self.get(key)
        if value is not None and (type(value) is not int or not 0 <= value <= 2**31):
            raise self.invalid(key, f"an integer from 0 to {2**31}")
        return default if value is None else value

    def divisor(self, key: str, default: int, what: str, whole: int) -> int:
        value = self.size(key, default)
        if whole % value:
            raise self.invalid(key, f"a divisor of {what} {whole}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value: Any = self.get(key)
        value = default if value is None else value
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def optional(self, key: str, read: Callable[[str], T]) -> T | None:
        """What one of the readers gives, or None if the key is missing or null."""
        return None if self.get(key) is None else read(key)

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
            raise self.invalid(key, "a finite number, zero or more")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            raise self.invalid(key, f"one that is supported ({', '.join(options)})")
        return options[value]

    def token_ids(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        """One id, a list of them, or null for none."""
        value = self.get(key, list(default))
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.invalid(key, "a token id or a list of them")
        return tuple(ids)

    def refuse(self, *keys: str) -> None:
        """Raise if one of these options is on: ignoring it would run another model."""
        for key in keys:
            if self.get(key):
                raise ValueError(f"{self.path}: {self._within}{key} is not supported")

    def unheeded(self, *without_effect: str) -> list[str]:
        """The options that are on, that no reader asked for and no pattern matches."""
        idle = re.compile("|".join(without_effect))
        return [
            self._within + key
            for key, value in self.values.items()
            if value
            and key not in self._heeded
            and not (idle.fullmatch(key) or is_note(key, value))
        ]

    def refuse_unheeded(self, *without_effect: str) -> None:
        if unknown := self.unheeded(*without_effect):
            raise ValueError(
                f"{self.path}: not supported, and so not run: {', '.join(unknown)}; "
                "remove any that does not change what the model computes"
            )

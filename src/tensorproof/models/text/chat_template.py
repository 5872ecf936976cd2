"""A chat template, as a checkpoint carries it."""

from collections.abc import Mapping
from typing import NamedTuple


class ChatTemplate(NamedTuple):
    text: str  # in Jinja, as transformers renders it
    special_tokens: Mapping[str, str]  # its variables, such as bos_token
    others: Mapping[str, str] = {}  # by their names, such as tool_use

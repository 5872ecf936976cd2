"""A tokenizer of single characters, and microgpt's way to mark documents and turns."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tensorproof.models.text.chat_template import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BOS = "<bos>"
END_TURN = "<end_turn>"
ROLES = ("user", "assistant")

_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role not in ROLES %}
        {{- raise_exception("the model knows no " + message.role + " messages") }}
    {%- endif %}
    {{- "<" + message.role + ">" + message.content + "<end_turn>" }}
{%- endfor %}
{{- "<assistant>" if add_generation_prompt else bos_token -}}
"""


def role_token(role: str) -> str:
    return f"<{role}>"


def chat_marks(roles: Sequence[str] = ROLES) -> list[str]:
    """The special tokens of a chat model, in the order of their ids."""
    return [*map(role_token, roles), END_TURN, BOS]


def chat_template(roles: Sequence[str] = ROLES) -> ChatTemplate:
    return ChatTemplate(_TEMPLATE.replace("ROLES", repr(list(roles))), {"bos_token": BOS})


def character_tokenizer(characters: Iterable[str], marks: Sequence[str] = ()) -> "Tokenizer":
    """The characters have the first ids, in the order of their first use, and `marks` the next."""
    from tokenizers import Tokenizer, decoders, models

    ids = {c: token for token, c in enumerate(dict.fromkeys(characters))}
    if wrong := [c for c in ids if not isinstance(c, str) or len(c) != 1]:
        raise ValueError(f"character_tokenizer: {wrong[0]!r} is not a single character")
    if isinstance(marks, str):
        raise TypeError(f"character_tokenizer: `marks` is a list of tokens, such as [{marks!r}]")
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(marks))
    return tokenizer


def id_of(tokenizer: "Tokenizer", mark: str) -> int:
    token = tokenizer.token_to_id(mark)
    if token is None:
        raise ValueError(f"the tokenizer lacks {mark}")
    return token


def begin_prompts_with(tokenizer: "Tokenizer", token: int) -> None:
    """A model that learnt from documents has never seen a text without the token before it."""
    from tokenizers.processors import TemplateProcessing

    # A name of its own, since the template's syntax has no room for a space or a colon.
    first = {"id": "first", "ids": [token], "tokens": [tokenizer.id_to_token(token)]}
    tokenizer.post_processor = TemplateProcessing(
        single="first $A", pair="first $A first $B", special_tokens=[first]
    )

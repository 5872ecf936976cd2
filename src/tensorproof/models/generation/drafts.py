"""A model that guesses for a larger one, and whether it can."""

from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from tensorproof.models.language_model import LanguageModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Draft(NamedTuple):
    name: str
    model: LanguageModel
    tokenizer: "Tokenizer | None"


@runtime_checkable
class DraftModel(Protocol):
    """A `Model`."""

    def _as_draft(self) -> Draft: ...


def draft_of(given: object) -> Draft | None:
    if given is not None and not isinstance(given, DraftModel):
        raise TypeError(f"draft must be a Model, as `load` gives, not a {type(given).__name__}")
    return None if given is None else given._as_draft()


def require_same_vocabulary(
    draft: Draft, name: str, model: LanguageModel, tokenizer: "Tokenizer | None"
) -> None:
    """The ids past a tokenizer's last are only padding, so their number may differ."""
    sizes, difference = (draft.model.vocab_size, model.vocab_size), None
    if draft.tokenizer is not None and tokenizer is not None:
        sizes = draft.tokenizer.get_vocab_size(), tokenizer.get_vocab_size()
        for token in range(min(sizes)):
            own, other = draft.tokenizer.id_to_token(token), tokenizer.id_to_token(token)
            if own != other:
                difference = f"its token {token} is {own!r}, and not {other!r}"
                break
    if sizes[0] != sizes[1]:
        difference = f"it has {sizes[0]:,} tokens, and not {sizes[1]:,}"
    if difference:
        raise ValueError(
            f"the draft {draft.name} has another vocabulary than {name}: {difference}; "
            "take a smaller model of the same family, or prompt lookup"
        )

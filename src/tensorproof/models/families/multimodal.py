"""Checkpoints that hold a text model beside models of images or sound, which are passed over."""

import re
from dataclasses import dataclass

from tensorproof.models.config import Config

SECTION = "text_config"
TEXT_PREFIX = re.compile(r"(model\.)?(language_model\.)+")
"""Before a text model's own names: transformers 4 wrote the short form, and 5 has the long."""

# Keys beside the text model's section that hold for it too, and win over its own.
_OF_THE_WHOLE = ["bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype"]
_OF_THE_WHOLE += ["quantization_config", "quantization", "auto_map", "is_causal"]
_OF_OTHER_MODELS = r"(\w+_)?(vision|audio|image|video)(_\w+)?|\w+_token_index"


def name_in_whole(name: str) -> str:
    """That which a text model's layer has in transformers' module for the whole checkpoint."""
    return re.sub(r"^model\.", "model.language_model.", name)


@dataclass(frozen=True)
class Multimodal:
    """A kind of checkpoint whose `text_config` is of the family.

    Attributes:
        model_type: That of the whole.
        other_tensors: A pattern for the first part of the other models' tensors, after "model.".
        without_effect: Patterns for their config keys, beyond those that say what they are of.
        ties_embeddings: The default of the whole's `tie_word_embeddings`.
        is_default: Whether a `text_config` without a `model_type` is of the family.
    """

    model_type: str
    other_tensors: str
    without_effect: tuple[str, ...] = ()
    ties_embeddings: bool = True
    is_default: bool = True

    def text_values(self, config: Config, idle: tuple[str, ...]) -> dict[str, object]:
        """The section, with what the whole says of it. `idle` are the keys that any config has."""
        text = config.section(SECTION)
        if not text.values:
            raise config.invalid(SECTION, "the config of a text model")
        values = dict(text.values)
        values |= {key: own for key in _OF_THE_WHOLE if (own := config.get(key)) is not None}
        # If they disagree and a head is stored, that is used. If none is, only tying gives one.
        values["tie_word_embeddings"] = any(
            part.get("tie_word_embeddings") is not None and part.flag("tie_word_embeddings", False)
            for part in (config.with_defaults({"tie_word_embeddings": self.ties_embeddings}), text)
        )
        repeated = [re.escape(k) for k, value in config.values.items() if values.get(k) == value]
        config.refuse_unheeded(*idle, _OF_OTHER_MODELS, *self.without_effect, *repeated)
        return values

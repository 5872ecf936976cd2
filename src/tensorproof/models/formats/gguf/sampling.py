"""A model's own settings for sampling, which a folder has in generation_config.json."""

from collections.abc import Mapping

import numpy as np

from tensorproof.models.config import Config

_PREFIX, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def _as_json(value: object) -> object:
    if isinstance(value, float) and abs(value) < 1e38:
        # The shortest decimal for a float32, so that 0.6 is the 0.6 of the model's folder.
        return float(str(np.float32(value)))
    return value if isinstance(value, int) else str(value)


def generation_config_of(metadata: Config) -> dict[str, object]:
    """Any other setting keeps its name, as llama.cpp's converter has it, to be refused on use."""
    values, names = metadata.values, {key: name for name, key in _KEYS.items()}
    found = {
        names.get(short := key.removeprefix(_PREFIX), short): _as_json(value)
        for key, value in values.items()
        if key.startswith(_PREFIX)
    }
    if found.keys() & (_KEYS.keys() - {"repetition_penalty"}):
        # llama.cpp samples unless the temperature is 0 or less.
        temperature = found.get("temperature")
        found["do_sample"] = not isinstance(temperature, int | float) or temperature > 0
    return found | ({"suppress_tokens": values[_SUPPRESSED]} if _SUPPRESSED in values else {})


def sampling_keys(generation_config: Mapping[str, object]) -> dict[str, object]:
    keys: dict[str, object] = {}
    for name, key in _KEYS.items():
        if isinstance(value := generation_config.get(name), int | float) and 0 <= value < 2**31:
            keys[_PREFIX + key] = int(value) if name == "top_k" else float(value)
    suppressed = generation_config.get("suppress_tokens")
    if isinstance(suppressed, list) and {*map(type, suppressed)} == {int}:
        keys[_SUPPRESSED] = suppressed
    return keys

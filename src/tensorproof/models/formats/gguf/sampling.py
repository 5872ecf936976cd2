"""A model's own settings for sampling, which a folder has in generation_config.json."""

from collections.abc import Mapping

from tensorproof.models.config import Config

_PREFIX, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def generation_config_of(metadata: Config) -> dict[str, object]:
    values = metadata.values
    found = {name: values[_PREFIX + key] for name, key in _KEYS.items() if _PREFIX + key in values}
    if found.keys() - {"repetition_penalty"}:  # llama.cpp samples unless it is told otherwise.
        found["do_sample"] = found.get("temperature") != 0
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

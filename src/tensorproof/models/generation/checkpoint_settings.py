"""The options that a checkpoint's generation_config.json stands for, as transformers reads it."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

from tensorproof.models.generation.options import Options, Request

# What transformers takes where the file samples, and has no top_k.
USUAL_TOP_K = 50

_OPTIONS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
# These say how transformers is to compute or report, or belong to a setting that is refused itself.
_WITHOUT_EFFECT = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length"),
    *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len"),
    *(
        "compile_config",
        "disable_compile",
        "prefill_chunk_size",
        "low_memory",
        "attn_implementation",
    ),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "length_penalty", "early_stopping"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "mirostat_tau", "mirostat_eta", "xtc_threshold"),
}
# Any other setting is off if it is null, false, 0 or empty.
_OFF_AT = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    "penalty_last_n": -1,  # llama.cpp's window for the penalties: the whole text
}
_ON_AT_ZERO = ("forced_bos_token_id", "forced_eos_token_id", "guidance_scale", "penalty_last_n")
# From an item of each to some ids and their bias.
_BIASES: dict[str, Callable[[Any], Any]] = {
    "sequence_bias": tuple,
    "bad_words_ids": lambda ids: (ids, -math.inf),
    "suppress_tokens": lambda token: ([token], -math.inf),
}


def settings_of(name: str, config: Mapping[str, Any], overrides: Options) -> Options:
    """Raises for a setting that we do not implement. `overrides` win, a bias token by token."""
    left = {
        key: value
        for key, value in config.items()
        if value is not None and key not in _WITHOUT_EFFECT and not key.startswith("_")
    }
    own = Request.of(overrides)
    try:
        options: dict[str, Any] = _take_options(left) | overrides
        if bias := _take_bias(left):
            options["logit_bias"] = bias | dict(own.penalties.bias)
        Request.of(cast(Options, options))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the sampling settings of {name} cannot be used: {error}") from error
    if options.get("repetition_penalty", 1) == 1:
        left.pop("penalty_last_n", None)
    unknown = [
        f"{key} = {json.dumps(value):.40}"
        for key, value in left.items()
        if (value or key in _ON_AT_ZERO) and value != _OFF_AT.get(key)
    ]
    if unknown:
        raise ValueError(
            f"{name} has sampling settings that are not supported: {', '.join(unknown)}; "
            "give the others yourself"
        )
    return cast(Options, options)


def _take_options(left: dict[str, Any]) -> dict[str, Any]:
    options = {option: left.pop(key) for key, option in _OPTIONS.items() if key in left}
    if not isinstance(samples := left.pop("do_sample", False), bool):
        raise TypeError(f"do_sample must be true or false, not {samples!r}")
    if samples:
        options.setdefault("top_k", USUAL_TOP_K)
    else:
        options["temperature"] = 0
    if options.get("top_k") in (0, -1):
        del options["top_k"]
    return options


def _take_bias(left: dict[str, Any]) -> dict[int, float]:
    """A setting for sequences of several tokens is left."""
    bias: dict[int, float] = {}
    for key, as_pair in _BIASES.items():
        try:
            pairs = [(list(ids), value) for ids, value in map(as_pair, left.get(key, ()))]
            if all(len(ids) == 1 for ids, _ in pairs):
                bias |= {ids[0]: value for ids, value in pairs}
                left.pop(key, None)
        except (TypeError, ValueError):
            raise TypeError(f"{key} must be a list in the form that transformers takes") from None
    return bias

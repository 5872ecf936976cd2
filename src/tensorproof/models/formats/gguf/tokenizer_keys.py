"""From a tokenizer to the keys of a GGUF file, for the kinds that llama.cpp has."""

import json
import logging
import re
from typing import TYPE_CHECKING, Any

from tensorproof.models.config import Config
from tensorproof.models.formats.checkpoint import Checkpoint
from tensorproof.models.formats.gguf.tokenizer import (
    KEY,
    PHI3_UNSTRIPPED,
    ROLES,
    SPLITTINGS,
    TEMPLATE_KEY,
    GgufVocabulary,
)
from tensorproof.models.formats.sentencepiece import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)
from tensorproof.models.text.tokenizer_steps import (
    GPT2_WORDS,
    SPACE,
    Splitting,
    puts_a_space_first,
    steps_of,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# The file's tokenizer must give the same ids for this.
_PROBE = (
    "It's 1984: THEY'LL pay $1,234,567.89 for camelCase_names/paths,\r\n\tand  then   stop.\n\n"
    "Caf\xe9 cafe\u0301 \u0928\u092e\u0938\u094d\u0924\u0947 \u732b\u304c \U0001f999\U0001f999 x "
)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"llama.cpp has no tokenizer with {what}")


def _splitting(tokenizer: "Tokenizer") -> Splitting:
    patterns = []
    for step in steps_of(tokenizer.pre_tokenizer):
        kind, way = step["type"], (step.get("behavior"), step.get("invert"))
        if kind == "ByteLevel" and step["add_prefix_space"]:
            raise _unsupported("byte pairs and add_prefix_space")
        if kind == "ByteLevel":
            patterns += [GPT2_WORDS] * step.get("use_regex", True)
        elif kind == "Digits":
            patterns.append(r"\p{N}" if step["individual_digits"] else r"\p{N}+")
        # To keep the matches alone is the same, for a pattern that leaves nothing out.
        elif kind == "Split" and way in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"].get("Regex"))
        else:
            raise _unsupported(f"the pre-tokenizer {kind}")
    normalizers = [step["type"] for step in steps_of(tokenizer.normalizer)]
    if others := [kind for kind in normalizers if kind != "NFC"]:
        raise _unsupported(f"byte pairs and the normalizer {others[0]}")
    whole_words = bool(getattr(tokenizer.model, "ignore_merges", False))
    return Splitting(tuple(patterns), bool(normalizers), whole_words)


def _merges(model: dict[str, Any]) -> list[str]:
    if any(" " in part for pair in model["merges"] for part in pair):
        raise _unsupported("a space in a merge")
    return [" ".join(pair) for pair in model["merges"]]


def _byte_pairs(tokenizer: "Tokenizer", model: dict[str, Any]) -> dict[str, Any]:
    own = _splitting(tokenizer)
    names = [name for name, known in SPLITTINGS.items() if known.patterns == own.patterns]
    if not names:
        raise _unsupported(f"the splitting {' then '.join(map(str, own.patterns)) or 'of none'}")
    name = max(
        names, key=lambda n: (SPLITTINGS[n].whole_words == own.whole_words, SPLITTINGS[n] == own)
    )
    keys: dict[str, Any] = {"model": "gpt2", "pre": name, "merges": _merges(model)}
    if own.composes or SPLITTINGS[name].composes:
        keys["normalizer.nfc"] = own.composes
    return keys


def _character_pairs(
    tokenizer: "Tokenizer", model: dict[str, Any], tokens: list[str], architecture: str
) -> dict[str, Any]:
    if not model.get("byte_fallback") or sum(map(bool, map(_BYTE_TOKEN.fullmatch, tokens))) < 256:
        raise _unsupported("characters that it cannot spell in bytes")
    steps = [*steps_of(tokenizer.normalizer), *steps_of(tokenizer.pre_tokenizer)]
    for step in steps:
        is_of_spaces = step.get("pattern") == {"String": " "} or SPACE in step.values()
        if not is_of_spaces:
            raise _unsupported(f"SentencePiece's tokens and the step {step['type']}")
    keys: dict[str, Any] = {"add_space_prefix": puts_a_space_first(tokenizer)}
    if any(step.get("prepend_scheme") == "first" for step in steps):
        keys["metaspace.prepend_scheme"] = "first"
    if architecture == "gemma4" and not keys["add_space_prefix"]:
        return keys | {"model": "gemma4", "merges": _merges(model)}
    # llama.cpp joins the neighbours that make the best token, and the first merge makes the best.
    ranks: dict[str, int] = {}
    for pair in model["merges"]:
        ranks.setdefault("".join(pair), len(ranks))
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return keys | {"model": "llama", "pre": "default", "scores": scores}


def _vocabulary(description: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    # Gemma 3's smallest has a mark for images that lies past its embedding.
    model, added = description["model"], [t for t in description["added_tokens"] if t["id"] < size]
    if (last := max(model["vocab"].values(), default=0)) >= size:
        raise ValueError(f"its tokenizer has the id {last}, and the model only {size} tokens")
    tokens, types = [f"[PAD{i}]" for i in range(size)], [UNUSED] * size
    spells = bool(model.get("byte_fallback"))
    for token, i in model["vocab"].items():
        tokens[i], types[i] = token, BYTE if spells and _BYTE_TOKEN.fullmatch(token) else NORMAL
    for each in added:
        i, text = each["id"], each["content"]
        # Gemma lists its runs of spaces so. No text holds them, and merges make them.
        if not (types[i] == NORMAL and spells and not text.strip(SPACE)):
            tokens[i], types[i] = text, CONTROL if each["special"] else USER_DEFINED
    if spells and model.get("unk_token") in model["vocab"]:
        types[model["vocab"][model["unk_token"]]] = UNKNOWN
    return tokens, types


def _ids(checkpoint: Checkpoint, tokenizer: "Tokenizer") -> dict[str, Any]:
    named, size = checkpoint.special_tokens(), checkpoint.vocab_size
    ids = {
        role: tokenizer.token_to_id(named.get(f"{name}_token", "")) for name, role in ROLES.items()
    }
    for role, own in (("bos", checkpoint.bos), ("eos", checkpoint.eos)):
        if ids[role] is None and own:
            ids[role] = own[0]
    framed = tokenizer.encode("a")
    inner = [at for at, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    frame = {"bos": framed.ids[: inner[0]], "eos": framed.ids[inner[-1] + 1 :]} if inner else {}
    keys: dict[str, Any] = {}
    for role in ("bos", "eos"):
        if len(around := frame.get(role, [])) > 1:
            raise _unsupported(f"{len(around)} tokens at one end of each text")
        keys[f"add_{role}_token"] = bool(around)
        ids[role] = around[0] if around else ids[role]
    return keys | {
        f"{role}_token_id": token
        for role, token in ids.items()
        if token is not None and 0 <= token < size
    }


def _template_keys(checkpoint: Checkpoint) -> dict[str, object]:
    if (template := checkpoint.chat_template()) is None:
        return {}
    keys: dict[str, object] = {TEMPLATE_KEY: template.text}
    keys |= {f"{TEMPLATE_KEY}.{name}": text for name, text in template.others.items()}
    return keys | ({f"{TEMPLATE_KEY}s": list(template.others)} if template.others else {})


def _differences(ours: "Tokenizer", theirs: "Tokenizer", is_first: bool) -> list[str]:
    """What llama.cpp does otherwise, which its own converter's files do too."""
    if ours.encode(_PROBE).ids != theirs.encode(_PROBE).ids:
        raise _unsupported("its way to join characters: the same merges give other ids")
    marks = [token.content for token in theirs.get_added_tokens_decoder().values()]
    texts = [f"a {mark} b{mark}c" for mark in marks]
    found = [
        mark
        for mark, text in zip(marks, texts, strict=True)
        if ours.encode(text).ids != theirs.encode(text).ids
    ]
    if is_first or ours.encode(" a").ids != theirs.encode(" a").ids:
        return ["puts one more space after a special token, or before a text that begins with one"]
    return [f"keeps the spaces beside {found[0]} otherwise"] if found else []


def tokenizer_keys(checkpoint: Checkpoint, architecture: str) -> dict[str, object]:
    if (tokenizer := checkpoint.tokenizer()) is None:
        return {f"{KEY}model": "none"}
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise _unsupported(f"a {model['type']} model that we can write")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _unsupported(option)
    tokens, types = _vocabulary(description, checkpoint.vocab_size)
    if any(step["type"] == "ByteLevel" for step in steps_of(tokenizer.pre_tokenizer)):
        own = _byte_pairs(tokenizer, model)
    else:
        own = _character_pairs(tokenizer, model, tokens, architecture)
    own |= {"tokens": tokens, "token_type": types} | _ids(checkpoint, tokenizer)
    keys: dict[str, object] = {KEY + key: value for key, value in own.items()}
    strips = {each["content"] for each in description["added_tokens"] if each["rstrip"]}
    if own["model"] == "llama" and "</s>" in strips and {*PHI3_UNSTRIPPED} <= {*tokens} - strips:
        keys["general.name"] = "Phi3"

    def read() -> GgufVocabulary:
        values = keys | {"general.architecture": architecture}
        return GgufVocabulary(Config(checkpoint.config.path, values))

    ends = read().ends()
    unknown = [end for end in checkpoint.eos if end not in ends and 0 <= end < len(tokens)]
    if len(unknown) > 2:
        raise ValueError(
            f"it ends a text at {len(unknown)} ids that llama.cpp does not know by their text, "
            "and a file has room for 2"
        )
    keys |= {
        f"{KEY}{role}_token_id": end for role, end in zip(("eot", "eom"), unknown, strict=False)
    }
    notes = _differences(tokenizer, read().tokenizer(), "metaspace.prepend_scheme" in own)
    if own["model"] == "gpt2" and "eos_token_id" not in own:
        notes.append("ends a text at the token 11, since the model names none")
    if own.get("normalizer.nfc"):  # It reads the key, and heeds it only for Unigram.
        notes.append("does not compose a text to NFC")
    if notes:
        logging.getLogger(__name__).warning(
            f"Note: unlike {checkpoint.name}, llama.cpp {'; and '.join(notes)}"
        )
    return keys | _template_keys(checkpoint)

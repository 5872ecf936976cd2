"""The steps of the usual tokenizers, for files that hold little more than a vocabulary."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
LONGEST_TOKEN = 512  # SentencePiece makes none longer
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def llama3_words(digits: int) -> str:
    number = r"\p{N}" if digits == 1 else rf"\p{{N}}{{1,{digits}}}"
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def cased_words(digits: int, contractions: bool) -> str:
    """A word ends where a capital follows a small letter, as in o200k and in Mistral's Tekken."""
    number = r"\p{N}" if digits == 1 else rf"\p{{N}}{{1,{digits}}}"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    start, end = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" * contractions
    return (
        f"{start}{upper}*{lower}+{end}|{start}{upper}+{lower}*{end}|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# Qwen2's, but that combining marks stay with their letters.
QWEN35_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Splitting(NamedTuple):
    """How a byte-level tokenizer prepares a text."""

    patterns: tuple[str, ...] = ()  # each splits what the one before left; none stands for GPT-2's
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a piece that is a token is not built up by merges


QWEN_SPLITTING = Splitting((llama3_words(1),), composes=True)
QWEN35_SPLITTING = Splitting((QWEN35_WORDS,), composes=True)


def byte_level(
    ids: Mapping[str, int], merges: Sequence[tuple[str, str]], splitting: Splitting
) -> "Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.BPE(dict(ids), list(merges), ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes]) if splits else as_bytes
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def steps_of(part: Any) -> list[dict[str, Any]]:
    """A normalizer's or a pre-tokenizer's steps, as tokenizer.json holds them."""
    if part is None:
        return []
    state = json.loads(part.__getstate__())
    steps: list[dict[str, Any]] = state.get("normalizers", state.get("pretokenizers", [state]))
    return steps


def splits_as(tokenizer: "Tokenizer", splitting: Splitting) -> bool:
    def traits(of: "Tokenizer") -> list[object]:
        steps = [*steps_of(of.normalizer), *steps_of(of.pre_tokenizer)]
        whole_words = getattr(of.model, "ignore_merges", None)
        return [whole_words, *({**step, "trim_offsets": None} for step in steps)]

    return traits(tokenizer) == traits(byte_level({}, [], splitting))


def sentencepiece(
    ids: Mapping[str, int], best_first: Iterable[str], unknown: str | None
) -> "Tokenizer":
    """SentencePiece's BPE joins the neighbours that make the best token."""
    merges = [
        (token[:cut], token[cut:])
        for token in best_first
        if len(token) <= LONGEST_TOKEN
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    return character_pairs(ids, merges, unknown)


def character_pairs(
    ids: Mapping[str, int], merges: list[tuple[str, str]], unknown: str | None
) -> "Tokenizer":
    """BPE on characters, which spells one that it lacks in bytes."""
    from tokenizers import Tokenizer, models

    options: dict[str, Any] = {"unk_token": unknown} if unknown in ids else {}
    return Tokenizer(models.BPE(dict(ids), merges, fuse_unk=True, byte_fallback=True, **options))


def mark_spaces(tokenizer: "Tokenizer", scheme: str) -> None:
    """Write spaces as SentencePiece does, and put one before a text as `scheme` says.

    "always" does so after each special token too, "first" does not, and neither doubles a space
    that is there already. "extra" is "always" and does. "never" adds none.
    """
    from tokenizers import decoders, normalizers, pre_tokenizers

    if scheme == "extra":
        reading = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(reading), None
    else:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    writing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    unprefix = [] if scheme == "never" else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence([*writing, *unprefix])


def only_marks_spaces(tokenizer: "Tokenizer") -> bool:
    """Whether its steps are those of `mark_spaces`, under any scheme."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    steps = [*steps_of(tokenizer.normalizer), *steps_of(tokenizer.pre_tokenizer)]
    return bool(steps) and all(
        step in (replace, {"type": "Prepend", "prepend": SPACE})
        or (step["type"], step.get("replacement")) == ("Metaspace", SPACE)
        for step in steps
    )


def puts_a_space_first(tokenizer: "Tokenizer") -> bool:
    return any(
        step["type"] == "Prepend"
        or step.get("add_prefix_space")
        or step.get("prepend_scheme", "never") != "never"
        for step in (*steps_of(tokenizer.normalizer), *steps_of(tokenizer.pre_tokenizer))
    )


def set_prefix_space(tokenizer: "Tokenizer", wanted: bool) -> None:
    """For a byte-level tokenizer. Any other stays as it is."""
    splitter = tokenizer.pre_tokenizer
    steps = steps_of(splitter)
    if any(s["type"] == "ByteLevel" and s["add_prefix_space"] != wanted for s in steps):
        from tokenizers.pre_tokenizers import Sequence

        changed = [
            s | {"add_prefix_space": wanted} if s["type"] == "ByteLevel" else s for s in steps
        ]
        splitter = Sequence([])
        splitter.__setstate__(json.dumps({"type": "Sequence", "pretokenizers": changed}).encode())
        tokenizer.pre_tokenizer = splitter


def frame_texts(tokenizer: "Tokenizer", before: Sequence[int], after: Sequence[int]) -> None:
    """Have the tokenizer put these ids around each text, and no others."""
    from tokenizers.processors import TemplateProcessing

    # Under names of our own, since a template cannot spell a token that holds a colon.
    frame = {name: ids for name, ids in (("before", before), ("after", after)) if ids}
    tokenizer.post_processor = TemplateProcessing(
        single=["before"] * bool(before) + ["$A"] + ["after"] * bool(after),
        special_tokens=[
            {"id": name, "ids": list(ids), "tokens": list(map(tokenizer.id_to_token, ids))}
            for name, ids in frame.items()
        ],
    )

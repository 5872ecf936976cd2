"""The tokenizer that a GGUF file's metadata describes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tensorproof.lazy import cached_property
from tensorproof.models.config import Config
from tensorproof.models.formats.sentencepiece import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from tensorproof.models.text import tokenizer_steps as steps
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.tokenizer_steps import (
    GPT2_WORDS,
    QWEN35_SPLITTING,
    QWEN_SPLITTING,
    Splitting,
    cased_words,
    llama3_words,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

KEY = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
# The file has no place for generation_config.json's list of ends, so llama.cpp knows them by text.
ENDS = frozenset(
    """<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|endoftext|> <|end_of_text|>
    <end_of_turn> <end_of_utterance> <turn|> </s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <|return|>
    <|call|> <|calls|> <|flush|> <|tool_response>""".split()  # noqa: SIM905
) | {"<\uff5cend\u2581of\u2581sentence\uff5c>"}
# Some marks of code completion end a text too. These stand in where the file gives no id.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
# Beside either pair, <|end|> closes only a part of an answer.
_LATER_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_UNSUPPORTED = ("precompiled_charsmap", "remove_extra_whitespaces")
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SCHEMES = {name: name for name in ("always", "first", "never")}

_LLAMA3, _TEKKEN = "llama-bpe llama3 llama-v3", "tekken pixtral"
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting((GPT2_WORDS,)),
        "olmo mpt": Splitting((GPT2_WORDS,), composes=True),
        "smollm starcoder refact": Splitting((r"\p{N}", GPT2_WORDS)),
        _LLAMA3: Splitting((llama3_words(3),), whole_words=True),
        "smaug-bpe dbrx": Splitting((llama3_words(3),)),
        "qwen2 deepseek-r1-qwen": QWEN_SPLITTING,
        "qwen35": QWEN35_SPLITTING,
        _TEKKEN: Splitting((cased_words(1, contractions=False),), whole_words=True),
        "gpt-4o": Splitting((cased_words(3, contractions=True),)),
        "default": Splitting((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}
# Files from before the key existed are safe to read only where the architecture has one tokenizer.
_IMPLIED = {"gpt2": "gpt-2", "gptneox": "olmo", "qwen2": "qwen2", "qwen3": "qwen2"}


def names_phi3(name: str) -> bool:
    """By this alone llama.cpp knows that most special tokens take the white space after them."""
    return "phi3" in name.lower() or "phi-3" in name.lower()


def _array(metadata: Config, name: str, kinds: set[type], length: int | None = None) -> list[Any]:
    items = metadata.values.get(KEY + name)
    fits = isinstance(items, list) and length in (None, len(items))
    if not (isinstance(items, list) and fits and {*map(type, items[:1])} <= kinds):
        what = "strings" if str in kinds else "numbers, one for each token"
        raise ValueError(f"{metadata.path}: {KEY}{name} must be an array of {what}")
    return items


def _most_bytes(texts: Iterable[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


class GgufVocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        own = GgufVocabulary  # Bound methods would make a cycle, which keeps all the strings.
        models = {"gpt2": own._byte_pairs, "llama": own._sentencepiece, "gemma4": own._pairs}
        self._build = metadata.choice(f"{KEY}model", models)
        self._is_sentencepiece = metadata.get(f"{KEY}model") == "llama"
        self.tokens: list[str] = _array(metadata, "tokens", {str})
        self._types = [NORMAL] * len(self.tokens)
        if f"{KEY}token_type" in metadata.values:
            self._types = _array(metadata, "token_type", {int}, len(self.tokens))

    def _id(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._is_sentencepiece else {}
        found = self._metadata.values.get(f"{KEY}{role}_token_id", usual.get(role))
        if found is not None and type(found) is not int:
            raise self._metadata.invalid(f"{KEY}{role}_token_id", "a token id")
        # Converters write -1, as it is or unsigned, for a token that the model lacks.
        return found if found is not None and 0 <= found < len(self.tokens) else None

    def ids(self, *roles: str) -> tuple[int, ...]:
        return tuple(token for token in map(self._id, roles) if token is not None)

    def _of_type(self, *types: int) -> list[int]:
        return [i for i, kind in enumerate(self._types) if kind in types]

    @cached_property
    def _ends_by_text(self) -> list[int]:
        """Whatever their type, since converters often give a turn's end the wrong one."""
        absent = (texts for role, texts in _CODE_ENDS.items() if not self.ids(role))
        names = ENDS.union(*absent)
        found = {text: i for i, text in enumerate(self.tokens) if text in names}
        is_gemma = not found.keys().isdisjoint({"<end_of_turn>", "<|tool_response>"})
        if "</s>" in found and (is_gemma or self._types[found["</s>"]] == NORMAL):
            del found["</s>"]  # In Gemma's and Qwen2's vocabularies it is HTML.
        if any(pair <= found.keys() for pair in _LATER_ENDS):
            found.pop("<|end|>", None)
        return list(found.values())

    def ends(self) -> tuple[int, ...]:
        """The tokens at which generation stops, with EOS first."""
        named = self.ids("eos", "eot", "eom", *_CODE_ENDS)
        return tuple(dict.fromkeys((*named, *self._ends_by_text)))

    def special_tokens(self) -> dict[str, str]:
        return {
            f"{name}_token": self.tokens[token]
            for name, role in ROLES.items()
            for token in self.ids(role)
        }

    def chat_template(self) -> ChatTemplate | None:
        texts = {}
        for key, text in self._metadata.values.items():
            if f"{key}.".startswith(f"{TEMPLATE_KEY}."):
                if not isinstance(text, str):
                    raise ValueError(f"{self._metadata.path}: {key} must be text")
                texts[key[len(TEMPLATE_KEY) + 1 :]] = text
        return ChatTemplate(texts.pop(""), self.special_tokens(), texts) if "" in texts else None

    def tokenizer(self) -> "Tokenizer":
        from tokenizers import AddedToken

        metadata = self._metadata
        metadata.refuse(*(KEY + key for key in _UNSUPPORTED))
        ids = {token: i for i, token in enumerate(self.tokens) if self._types[i] != UNUSED}
        tokenizer = self._build(self, ids)
        self._add_normalizers(tokenizer)
        special = {*self._of_type(UNKNOWN, CONTROL), *self._ends_by_text}
        is_phi3 = self._is_sentencepiece and names_phi3(str(metadata.get("general.name", "")))
        tokenizer.add_tokens(
            [
                AddedToken(
                    self.tokens[i],
                    normalized=False,
                    special=i in special,
                    rstrip=is_phi3 and self.tokens[i] not in PHI3_UNSTRIPPED,
                )
                for i in sorted({*special, *self._of_type(USER_DEFINED)})
                if self._types[i] != UNUSED
            ]
        )
        is_framed = metadata.get(f"{KEY}pre") in f"{_LLAMA3} {_TEKKEN}".split()
        adds_bos = is_framed or metadata.get(f"{KEY}model") != "gpt2"
        before = self.ids("bos") if metadata.flag(f"{KEY}add_bos_token", adds_bos) else ()
        after = self.ids("eos") if metadata.flag(f"{KEY}add_eos_token", False) else ()
        if before or after:
            steps.frame_texts(tokenizer, before, after)
        return tokenizer

    def _add_normalizers(self, tokenizer: "Tokenizer") -> None:
        from tokenizers import normalizers

        options: dict[str, list[Any]] = {
            "strip_accents": [normalizers.NFD(), normalizers.StripAccents()],
            "lowercase": [normalizers.Lowercase()],
            "nfc": [normalizers.NFC()] if self._metadata.get(f"{KEY}model") != "gpt2" else [],
        }
        flagged = (
            name for name in options if self._metadata.flag(f"{KEY}normalizer.{name}", False)
        )
        if first := [step for name in flagged for step in options[name]]:
            later = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([*first, *later])

    def _prepend_scheme(self) -> str:
        return self._metadata.choice(f"{KEY}metaspace.prepend_scheme", _SCHEMES, "never")

    def _byte_pairs(self, ids: dict[str, int]) -> "Tokenizer":
        """As in llama.cpp, add_space_prefix has no effect on these."""
        metadata = self._metadata
        implied = _IMPLIED.get(metadata.values["general.architecture"])
        splitting = metadata.choice(f"{KEY}pre", SPLITTINGS, implied)
        if self._prepend_scheme() == "first":  # which is for pairs of characters, not of bytes
            raise metadata.invalid(f"{KEY}metaspace.prepend_scheme", "absent from byte pairs")
        composes = metadata.flag(f"{KEY}normalizer.nfc", splitting.composes)
        with self._merges(ids) as merges:
            return steps.byte_level(ids, merges, splitting._replace(composes=composes))

    def _pairs(self, ids: dict[str, int]) -> "Tokenizer":
        """Gemma 4's: merges of characters, with SentencePiece's spaces and bytes."""
        unknown = self.special_tokens().get("unk_token")
        with self._merges(ids) as merges:
            tokenizer = steps.character_pairs(ids, merges, unknown)
        steps.mark_spaces(tokenizer, "first" if self._prepend_scheme() == "first" else "never")
        return tokenizer

    @contextmanager
    def _merges(self, ids: dict[str, int]) -> Iterator[list[tuple[str, str]]]:
        """`tokenizers` checks them as it builds a model, so here a bad one need only be named."""
        metadata = self._metadata
        # The gguf package leaves an empty array out.
        texts = _array(metadata, "merges", {str}) if f"{KEY}merges" in metadata.values else []
        if not texts and any(len(self.tokens[i]) > 1 for i in self._of_type(NORMAL)):
            raise ValueError(f"{metadata.path} lacks {KEY}merges, which its tokens need")
        merges = [text.partition(" ")[::2] for text in texts]

        def check() -> None:
            for text, (left, right) in zip(texts, merges, strict=True):
                if left not in ids or right not in ids or left + right not in ids:
                    raise ValueError(
                        f"{metadata.path}: the merge {text[:100]!r} names no two tokens"
                    )

        if _most_bytes(texts) > _most_bytes(ids) + len(" ") or "" in ids:  # It may panic at these.
            check()
        try:
            yield merges
        except Exception:  # It raises nothing narrower.
            check()
            raise

    def _sentencepiece(self, ids: dict[str, int]) -> "Tokenizer":
        scores = _array(self._metadata, "scores", {int, float}, len(self.tokens))
        best_first = sorted(self._of_type(NORMAL), key=lambda i: -scores[i])
        unknown = self.special_tokens().get("unk_token")
        tokenizer = steps.sentencepiece(ids, (self.tokens[i] for i in best_first), unknown)
        # In llama.cpp add_space_prefix says whether there is a space, and the scheme only where.
        scheme = "first" if self._prepend_scheme() == "first" else "extra"
        has_prefix = self._metadata.flag(f"{KEY}add_space_prefix", True)
        steps.mark_spaces(tokenizer, scheme if has_prefix else "never")
        return tokenizer


def vocabulary_of(metadata: Config) -> GgufVocabulary | None:
    absent = metadata.values.get(f"{KEY}model", "none") in ("none", "no_vocab")
    return None if absent else GgufVocabulary(metadata)

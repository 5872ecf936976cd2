"""The tokenizer that a GGUF file's metadata describes."""

from typing import TYPE_CHECKING, Any, NamedTuple

from tensorproof.models.settings import Settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

KEY = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
LONGEST_PIECE = 512  # SentencePiece makes none longer
# The file has no place for generation_config.json's list of ends, so they are known by their text.
ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")
_UNSUPPORTED = (
    "add_sep_token",
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
    "suppress_tokens",
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _llama3_words(digits: int) -> str:
    number = r"\p{N}" if digits == 1 else rf"\p{{N}}{{1,{digits}}}"
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class Splitting(NamedTuple):
    """What the name of a pre-tokenizer stands for."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a piece that is a token is not built up by merges
    adds_bos: bool = False


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting((_GPT2_WORDS,)),
        "olmo mpt": Splitting((_GPT2_WORDS,), composes=True),
        "smollm starcoder refact": Splitting((r"\p{N}", _GPT2_WORDS)),
        "llama-bpe llama3 llama-v3": Splitting((_llama3_words(3),), False, True, True),
        "smaug-bpe dbrx": Splitting((_llama3_words(3),)),
        "qwen2 deepseek-r1-qwen": Splitting((_llama3_words(1),), composes=True),
        "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}
# Files from before the key existed are safe to read only where the architecture has one tokenizer.
_IMPLIED = {"gpt2": "gpt-2", "gptneox": "olmo", "qwen2": "qwen2", "qwen3": "qwen2"}


def _array(metadata: Settings, name: str, kinds: set[type], length: int | None = None) -> list[Any]:
    items = metadata.values.get(KEY + name)
    fits = isinstance(items, list) and length in (None, len(items))
    if not (isinstance(items, list) and fits and {*map(type, items[:1])} <= kinds):
        what = "strings" if str in kinds else "numbers, one for each token"
        raise ValueError(f"{metadata.path}: {KEY}{name} must be an array of {what}")
    return items


class Vocabulary:
    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata
        models = {"gpt2": False, "llama": True}
        self._is_sentencepiece = metadata.choice(f"{KEY}model", models)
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

    def ends(self) -> tuple[int, ...]:
        by_text = (i for i in self._of_type(CONTROL) if self.tokens[i] in ENDS)
        return tuple(dict.fromkeys((*self.ids("eos", "eot", "eom"), *by_text)))

    def special_tokens(self) -> dict[str, str]:
        return {
            f"{name}_token": self.tokens[token]
            for name, role in _ROLES.items()
            for token in self.ids(role)
        }

    def tokenizer(self) -> "Tokenizer":
        from tokenizers import AddedToken

        metadata = self._metadata
        metadata.refuse(*(KEY + key for key in _UNSUPPORTED))
        ids = {token: i for i, token in enumerate(self.tokens) if self._types[i] != UNUSED}
        build = self._sentencepiece if self._is_sentencepiece else self._byte_pairs
        tokenizer, adds_bos = build(ids)
        tokenizer.add_tokens(
            [
                AddedToken(self.tokens[i], normalized=False, special=self._types[i] != USER_DEFINED)
                for i in self._of_type(UNKNOWN, CONTROL, USER_DEFINED)
            ]
        )
        before = self.ids("bos") if metadata.flag(f"{KEY}add_bos_token", adds_bos) else ()
        after = self.ids("eos") if metadata.flag(f"{KEY}add_eos_token", False) else ()
        if before or after:
            tokenizer.post_processor = self._framing(before, after)
        return tokenizer

    def _framing(self, before: tuple[int, ...], after: tuple[int, ...]) -> Any:
        from tokenizers.processors import TemplateProcessing

        # Under names of our own, since a template cannot spell a token that holds a colon.
        frame = {"before": before, "after": after}
        return TemplateProcessing(
            single=["before"] * len(before) + ["$A"] + ["after"] * len(after),
            special_tokens=[
                {"id": name, "ids": list(ids), "tokens": [self.tokens[i] for i in ids]}
                for name, ids in frame.items()
                if ids
            ],
        )

    def _byte_pairs(self, ids: dict[str, int]) -> tuple["Tokenizer", bool]:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        metadata = self._metadata
        implied = _IMPLIED.get(metadata.values["general.architecture"])
        splitting = metadata.choice(f"{KEY}pre", SPLITTINGS, implied)
        metadata.refuse(f"{KEY}add_space_prefix")
        merges = []
        # The gguf package leaves an empty array out.
        for merge in _array(metadata, "merges", {str}) if f"{KEY}merges" in metadata.values else ():
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise ValueError(f"{metadata.path}: the merge {merge[:100]!r} names no two tokens")
            merges.append((left, right))
        if not merges and any(len(self.tokens[i]) > 1 for i in self._of_type(NORMAL)):
            raise ValueError(f"{metadata.path} lacks {KEY}merges, which its tokens need")

        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
        if metadata.flag(f"{KEY}normalizer.nfc", splitting.composes):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in splitting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> tuple["Tokenizer", bool]:
        """SentencePiece joins the neighbours that make the token of highest score."""
        from tokenizers import Tokenizer, decoders, models, normalizers

        metadata = self._metadata
        metadata.choice(f"{KEY}metaspace.prepend_scheme", {"always": None}, "always")
        scores = _array(metadata, "scores", {int, float}, len(self.tokens))
        best_first = (
            self.tokens[i] for i in sorted(self._of_type(NORMAL), key=lambda i: -scores[i])
        )
        merges = [
            (token[:cut], token[cut:])
            for token in best_first
            if len(token) <= LONGEST_PIECE
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]
        unknown = self.special_tokens().get("unk_token")
        options: dict[str, Any] = {"unk_token": unknown} if unknown in ids else {}
        tokenizer = Tokenizer(models.BPE(ids, merges, fuse_unk=True, byte_fallback=True, **options))
        reading: list[Any] = [normalizers.Replace(" ", SPACE)]
        writing: list[Any] = [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
        ]
        if metadata.flag(f"{KEY}add_space_prefix", True):
            reading.insert(0, normalizers.Prepend(SPACE))
            writing.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer = normalizers.Sequence(reading)
        tokenizer.decoder = decoders.Sequence(writing)
        return tokenizer, True


def vocabulary_of(metadata: Settings) -> Vocabulary | None:
    absent = metadata.values.get(f"{KEY}model", "none") in ("none", "no_vocab")
    return None if absent else Vocabulary(metadata)

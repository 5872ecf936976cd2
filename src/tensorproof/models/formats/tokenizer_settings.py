"""What a folder says of its tokenizer beside the vocabulary, read as transformers reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tensorproof.models.config import Config
from tensorproof.models.formats.source import CONFIG_FILE, read_config, read_json_object
from tensorproof.models.text import tokenizer_steps as steps
from tensorproof.models.text.characters import id_of
from tensorproof.models.text.encoding import TOKENIZER_FILE
from tensorproof.models.text.tokenizer_steps import QWEN35_SPLITTING, QWEN_SPLITTING, Splitting

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

TOKENIZER_SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
# In the order in which those that are new get their ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


class Files(Protocol):
    """As much of a Source as reading a tokenizer needs."""

    name: str

    def find(self, filename: str) -> Path | None: ...


class TokenizerClass(NamedTuple):
    """What one of transformers' classes assumes."""

    usual_tokens: Mapping[str, str]  # for the roles that the files do not mention
    splitting: Splitting | None = None  # if it is byte-level


_END_OF_TEXT = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
GENERIC = TokenizerClass({})
GPT2 = TokenizerClass(_END_OF_TEXT, Splitting())
GPT_NEOX = TokenizerClass(_END_OF_TEXT | {"pad_token": "<|padding|>"}, Splitting(composes=True))
LLAMA = TokenizerClass({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})
QWEN2 = TokenizerClass(
    dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"), QWEN_SPLITTING
)
QWEN35 = QWEN2._replace(splitting=QWEN35_SPLITTING)
_BY_NAME = {
    "CodeGenTokenizer": GPT2,
    "CodeLlamaTokenizer": LLAMA,
    "GPT2Tokenizer": GPT2,
    "GPTNeoXTokenizer": GPT_NEOX,
    "LlamaTokenizer": LLAMA,
    "Qwen2Tokenizer": QWEN2,
    "Qwen3_5Tokenizer": QWEN35,
}
# transformers overrules the class that a folder of these types names, as many name a wrong one.
IMPOSED = {"qwen2": QWEN2} | dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN35)
_TAKEN_AS_STORED = ("mistral", "mistral3", "ministral", "ministral3", "phi3")
_BY_MODEL_TYPE = {"gpt2": GPT2, "gpt_neox": GPT_NEOX, "qwen3": QWEN2, "qwen3_moe": QWEN2}
_BY_MODEL_TYPE |= IMPOSED | {"qwen3_5_text": QWEN35}
GENERIC_CLASS = "PreTrainedTokenizerFast"
_GENERIC_NAMES = ("PreTrainedTokenizer", "TokenizersBackend")


class TokenizerSettings:
    def __init__(self, source: Files) -> None:
        self._source = source
        path = source.find(TOKENIZER_SETTINGS_FILE)
        self.config = read_config(path) if path else Config(Path(source.name), {})
        self.config.refuse("fast_tokenizer_files")
        model = self._read(CONFIG_FILE)
        self.class_name = self.config.get("tokenizer_class") or model.get("tokenizer_class")
        self._name = str(self.class_name).removesuffix("Fast")
        self.kind = self._class_for(str(model.get("model_type")))
        # As `train`, and `convert` of a GGUF file, leave a folder. Its tokenizer.json is complete.
        is_saved_by_transformers = "transformers_version" in model
        self._is_ours = self.class_name == GENERIC_CLASS and not is_saved_by_transformers

        # This key took the place of the two older files, which it silences.
        self._is_old = "added_tokens_decoder" not in self.config.values
        older = self._read(SPECIAL_TOKENS_FILE) if self._is_old else {}
        self._values = {**self.config.values, **older}
        named = {key: value for key, value in self._values.items() if key.endswith("_token")}
        listed: list[Any] = []
        for extra in (self.config.get(_EXTRA) or self.config.get(_ADDITIONAL), older.get(_EXTRA)):
            if isinstance(extra, dict):
                named |= extra
            else:
                listed += self._list(extra)
        self._extra = list(map(self._token, listed or self._list(self._values.get(_ADDITIONAL))))
        self._named = {
            role: self._token(value)
            for role, value in (dict.fromkeys(_ROLES) | named).items()
            if value and (role in _ROLES or isinstance(value, str | dict))
        }

    def _read(self, name: str) -> dict[str, Any]:
        path = self._source.find(name)
        return read_json_object(path) if path else {}

    def _class_for(self, model_type: str) -> TokenizerClass:
        if self.class_name is None:
            return _BY_MODEL_TYPE.get(model_type, GENERIC)
        name, path = self._name, self._source.find(TOKENIZER_FILE)
        if model_type in IMPOSED and not (path and name in _GENERIC_NAMES):
            return IMPOSED[model_type]
        if model_type in _TAKEN_AS_STORED and path:
            return GENERIC
        kind = _BY_NAME.get(name, GENERIC)
        is_misnamed = kind is LLAMA and path and b'"ByteLevel"' in path.read_bytes()
        return GENERIC if is_misnamed else kind

    def _invalid(self, value: object, needed: str) -> ValueError:
        return ValueError(
            f"the tokenizer's files in {self._source.name} have {value!r:.100} in place of {needed}"
        )

    def _list(self, value: object) -> list[Any]:
        if value and not isinstance(value, list):
            raise self._invalid(value, "a list of tokens")
        return value if isinstance(value, list) else []

    def _token(self, value: object, special: bool = True) -> "AddedToken":
        from tokenizers import AddedToken

        fields: dict[str, Any] = value if isinstance(value, dict) else {"content": value}
        flags = {key: fields[key] for key in _FLAGS if key in fields}
        if not isinstance(fields.get("content"), str) or {*map(type, flags.values())} - {bool}:
            raise self._invalid(value, "a token")
        return AddedToken(fields["content"], **flags | ({"special": True} if special else {}))

    def _flag(self, key: str, default: bool) -> bool:
        return default if self.config.get(key) is None else self.config.flag(key, default)

    def stated_tokens(self) -> dict[str, str]:
        """The special tokens that the files name, by their roles, such as bos_token."""
        return {role: token.content for role, token in self._named.items()}

    def usual_tokens(self) -> dict[str, str]:
        usual = self.kind.usual_tokens.items()
        return {role: text for role, text in usual if role not in self._values}

    def special_tokens(self, tokenizer: "Tokenizer") -> dict[str, str]:
        """Also those of the class, if the vocabulary has them: the model has no row for others."""
        usual = self.usual_tokens().items()
        known = {role: text for role, text in usual if tokenizer.token_to_id(text) is not None}
        return known | self.stated_tokens()

    def _numbered_tokens(self, tokenizer: "Tokenizer") -> dict[int, "AddedToken"]:
        if self._is_old:
            special = {token.content for token in (*self._named.values(), *self._extra)}
            items = [
                (n, text, text in special) for text, n in self._read(ADDED_TOKENS_FILE).items()
            ]
        else:
            entries = self.config.section("added_tokens_decoder").values.items()
            items = [(number, entry, False) for number, entry in entries]
        for number, _, _ in items:
            if not str(number).isdecimal():
                raise self._invalid(number, "a token id")
        tokens = {int(number): self._token(entry, special) for number, entry, special in items}
        return tokens | (tokenizer.get_added_tokens_decoder() if self._is_old else {})

    def _add_tokens(self, tokenizer: "Tokenizer") -> None:
        numbered = self._numbered_tokens(tokenizer)
        new = {
            n: t.content for n, t in numbered.items() if tokenizer.token_to_id(t.content) is None
        }
        special = self.special_tokens(tokenizer)
        present = tokenizer.get_added_tokens_decoder()
        tokens = {token.content: token for token in present.values()}
        for number, token in sorted(numbered.items()):
            # The generic class leaves alone a token that tokenizer.json has in the same form.
            is_kept = self.kind is GENERIC and repr(token) == repr(present.get(number))
            if token.content in special.values() and not is_kept:
                token = self._token(token.__getstate__())
            tokens[token.content] = token
        marks = [self._named.get(role) or self._token(text) for role, text in special.items()]
        for token in (*marks, *self._extra):
            if self.kind is QWEN2:  # which drops their flags
                tokens[token.content] = self._token(token.content)
            if not self._is_ours or tokenizer.token_to_id(token.content) is None:
                tokens.setdefault(token.content, token)
        # All of them, since a token that is matched after the normalizer depends on that.
        tokenizer.add_tokens(list(tokens.values()))
        for number, text in new.items():
            if (found := tokenizer.token_to_id(text)) != number:
                raise ValueError(
                    f"the tokenizer's files in {self._source.name} disagree: they add {text!r} as "
                    f"token {number}, but its place after the vocabulary is {found}"
                )

    def _refuse_another_prefix(self, tokenizer: "Tokenizer") -> None:
        """Of a class that we do not know, we cannot tell which of the two files it heeds."""
        has_prefix = steps.puts_a_space_first(tokenizer)
        if self._flag("add_prefix_space", has_prefix) != has_prefix:
            raise ValueError(
                f"the tokenizer's files in {self._source.name} disagree on add_prefix_space, and "
                f"how a {self.class_name} settles that is not known; save the tokenizer again with "
                f"transformers, or remove the setting to follow {TOKENIZER_FILE}"
            )

    def apply(self, tokenizer: "Tokenizer", is_whole: bool) -> None:
        """`is_whole` says that it comes from tokenizer.json, which knows its own BOS and EOS."""
        if self.kind.splitting is not None:
            steps.set_prefix_space(tokenizer, self._flag("add_prefix_space", False))
        elif self.kind is LLAMA and steps.only_marks_spaces(tokenizer):
            is_legacy = self._name != "CodeLlamaTokenizer" and self._flag("legacy", False)
            scheme = "always" if is_legacy else "first"
            has_prefix = self._flag("add_prefix_space", True)
            steps.mark_spaces(tokenizer, scheme if has_prefix else "never")
        elif self.class_name and self._name not in (*_BY_NAME, *_GENERIC_NAMES):
            self._refuse_another_prefix(tokenizer)
        self._add_tokens(tokenizer)
        tokenizer.encode_special_tokens = self._flag("split_special_tokens", False)
        if not is_whole:
            special = self.special_tokens(tokenizer)
            before, after = (
                [id_of(tokenizer, special[role])]
                if role in special and self._flag(f"add_{role}", False)
                else []
                for role in ("bos_token", "eos_token")
            )
            steps.frame_texts(tokenizer, before, after)
        elif self.kind is GPT_NEOX:
            steps.frame_texts(tokenizer, [], [])

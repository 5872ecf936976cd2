"""A Hugging Face folder's tokenizer and chat templates: reading, writing and copying them."""

import codecs
import copy
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorproof.models.formats.sentencepiece import read_sentencepiece
from tensorproof.models.formats.source import (
    Folder,
    Name,
    Source,
    is_gguf,
    open_source,
    read_json_object,
)
from tensorproof.models.formats.tokenizer_settings import (
    ADDED_TOKENS_FILE,
    GENERIC,
    GENERIC_CLASS,
    IMPOSED,
    LLAMA,
    SPECIAL_TOKENS_FILE,
    Files,
    TokenizerSettings,
)
from tensorproof.models.formats.tokenizer_settings import (
    TOKENIZER_SETTINGS_FILE as TOKENIZER_SETTINGS_FILE,
)
from tensorproof.models.text import tokenizer_steps as steps
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.models.text.encoding import TOKENIZER_FILE
from tensorproof.serialization.pinned import refuse_lfs_pointer
from tensorproof.text import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
OLD_TEMPLATE_FILE = "chat_template.json"
TEMPLATES_FOLDER = "additional_chat_templates"
SENTENCEPIECE_FILE = "tokenizer.model"
CLASS_FILE = "tokenization_generic.py"
_CLASS_CODE = '''\
"""For `trust_remote_code=True`. Without that, transformers gives the same ids."""

from transformers import PreTrainedTokenizerFast


class GenericTokenizer(PreTrainedTokenizerFast):
    pass
'''
VOCABULARY_FILES = (TOKENIZER_FILE, "vocab.json", SENTENCEPIECE_FILE)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    TOKENIZER_SETTINGS_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    CLASS_FILE,
)
# What a model needs beside its config and its weights, with the templates' folder.
COMPANION_FILES = (
    GENERATION_FILE,
    *TOKENIZER_FILES,
    TEMPLATE_FILE,
    OLD_TEMPLATE_FILE,
    "tekken.json",
    "tiktoken.model",
)


def read_plain_tokenizer(
    source: Files, splitting: steps.Splitting | None = None
) -> "Tokenizer | None":
    """From tokenizer.json or GPT-2's older pair of files, whatever the files beside them say.

    Some stored runs began with these ids, and must resume with them.
    """
    from tokenizers import Tokenizer

    path = source.find(TOKENIZER_FILE)
    vocab = None if path else source.find("vocab.json")
    merges = source.find("merges.txt") if vocab else None
    try:
        if path:
            # As a str, the file would leave four times its size in the heap.
            tokenizer = Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        elif vocab and merges:
            lines = (line for line in read_text(merges).split("\n") if line)
            pairs = [line.partition(" ")[::2] for line in lines if not line.startswith("#version")]
            ids = read_json_object(vocab)
            tokenizer = steps.byte_level(ids, pairs, splitting or steps.Splitting())
            if splitting is None and "<|endoftext|>" in ids:
                tokenizer.add_special_tokens(["<|endoftext|>"])
        else:
            return None
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"{path or vocab} is not a valid tokenizer: {error}") from error
    return _made_exact(tokenizer)


def _made_exact(tokenizer: "Tokenizer") -> "Tokenizer":
    """One that has served for training may still cut or pad its input, or skip merges at random."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def exact_tokenizer(given: "Tokenizer") -> "Tokenizer":
    """Itself, or a copy if it would cut, pad or skip merges, which its owner may still want."""
    if not (given.truncation or given.padding or getattr(given.model, "dropout", None)):
        return given
    twin = copy.deepcopy(given)
    twin.encode_special_tokens = given.encode_special_tokens
    return _made_exact(twin)


def read_tokenizer(source: Files) -> "Tokenizer | None":
    """The folder's tokenizer, with the settings and the tokens that its other files add."""
    settings = TokenizerSettings(source)
    is_whole = source.find(TOKENIZER_FILE) is not None
    if not is_whole and settings.kind is LLAMA and (path := source.find(SENTENCEPIECE_FILE)):
        if tokenizer := read_sentencepiece(path):
            steps.mark_spaces(tokenizer, "first")
    else:
        tokenizer = read_plain_tokenizer(source, settings.kind.splitting)
        is_unnamed = settings.kind is GENERIC and settings.class_name is None
        if tokenizer and not (is_whole or settings.kind.splitting is not None or is_unnamed):
            raise ValueError(
                f"{source.name} has no {TOKENIZER_FILE}, and how a {settings.class_name} splits "
                "text is not known; save one with transformers: "
                "AutoTokenizer.from_pretrained(OLD).save_pretrained(NEW)"
            )
    if tokenizer:
        settings.apply(tokenizer, is_whole)
    return tokenizer


def read_special_tokens(source: Source) -> dict[str, str]:
    return TokenizerSettings(source).stated_tokens()


def read_plain_special_tokens(source: Source) -> dict[str, str]:
    """Those that go with `read_plain_tokenizer`, for the runs that began with it."""
    paths = filter(None, map(source.find, (SPECIAL_TOKENS_FILE, TOKENIZER_SETTINGS_FILE)))
    values = {
        key: value for path in paths for key, value in read_json_object(path).items() if value
    }
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in values.items()}
    return {k: text for k, text in texts.items() if k.endswith("_token") and isinstance(text, str)}


def _template_files(source: Source) -> dict[str, str]:
    """The names of the files that a folder may have, by the names of their templates."""
    others = (name for name in source.names(TEMPLATES_FOLDER) if name.endswith(".jinja"))
    files = {name.removesuffix(".jinja"): f"{TEMPLATES_FOLDER}/{name}" for name in others}
    return {"default": TEMPLATE_FILE} | files


def read_templates(source: Source) -> dict[str, str]:
    paths = {name: source.find(file) for name, file in _template_files(source).items()}
    if texts := {name: read_text(path) for name, path in paths.items() if path}:
        return texts
    holders = filter(None, map(source.find, (TOKENIZER_SETTINGS_FILE, OLD_TEMPLATE_FILE)))
    found: Any = next(filter(None, (read_json_object(p).get("chat_template") for p in holders)), {})
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    texts = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(text, str) for text in texts.values()):
        raise _no_default(source)
    return texts


def _no_default(source: Files) -> ValueError:
    return ValueError(
        f"{source.name}: chat_template must be text, or a list with one named default"
    )


def with_special_tokens(source: Files, texts: dict[str, str], usual: bool) -> ChatTemplate | None:
    """The templates `texts` and their variables. `usual` adds those that the class assumes."""
    if not texts:
        return None
    if "default" not in texts:
        raise _no_default(source)
    settings = TokenizerSettings(source)
    is_needed = any(role in text for role in settings.usual_tokens() for text in texts.values())
    tokenizer = read_tokenizer(source) if usual and is_needed else None
    special = settings.special_tokens(tokenizer) if tokenizer else settings.stated_tokens()
    return ChatTemplate(texts.pop("default"), special, texts)


def read_chat_template(source: Source) -> ChatTemplate | None:
    """With only the special tokens that the files name."""
    return with_special_tokens(source, read_templates(source), usual=False)


def chat_template_of(source: Source) -> ChatTemplate | None:
    return with_special_tokens(source, read_templates(source), usual=True)


def write_tokenizer(
    folder: Path,
    tokenizer: "Tokenizer",
    special_tokens: Mapping[str, str],
    template: ChatTemplate | None,
    *,
    model_type: str = "",
    context: int | None = None,
) -> None:
    """Write files from which transformers gives the same ids."""
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.to_str().encode())
    settings: dict[str, object] = {
        # Or transformers would build the family's usual tokenizer around this vocabulary.
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    imposed = IMPOSED.get(model_type, GENERIC).splitting
    if imposed is not None and not steps.splits_as(tokenizer, imposed):
        # For these, it heeds the class only beside this key, whose code it runs if it may.
        name = f"{CLASS_FILE.removesuffix('.py')}.GenericTokenizer"
        settings["auto_map"] = {"AutoTokenizer": [None, name]}
        (folder / CLASS_FILE).write_bytes(_CLASS_CODE.encode())
    if context:
        settings["model_max_length"] = context
    if tokenizer.encode_special_tokens:
        settings["split_special_tokens"] = True
    # To name an ordinary token would make it special, and so change how words are split.
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for role, text in special_tokens.items():
        if text in added or (template and role in template.text):
            settings[role] = text
    if template and template.others:
        texts = {"default": template.text, **template.others}.items()
        settings["chat_template"] = [{"name": name, "template": text} for name, text in texts]
    elif template:
        (folder / TEMPLATE_FILE).write_bytes(template.text.encode())
    (folder / TOKENIZER_SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def copy_companions(source: Source, folder: Path) -> None:
    for name in dict.fromkeys((*COMPANION_FILES, *_template_files(source).values())):
        if path := source.find(name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def token_ids(bos: Sequence[int], eos: Sequence[int]) -> dict[str, object]:
    """As config.json and generation_config.json have them."""
    return {
        "bos_token_id": next(iter(bos), None),
        "eos_token_id": eos[0] if len(eos) == 1 else list(eos) or None,
    }


def write_generation_ids(
    folder: Path, bos: Sequence[int], eos: Sequence[int], others: Mapping[str, object] | None = None
) -> None:
    values = {**(others or {}), **token_ids(bos, eos)}
    (folder / GENERATION_FILE).write_text(json.dumps(values, indent=2) + "\n")


def texts_of_ids(
    tokenizer: "Tokenizer | None", bos: Sequence[int], eos: Sequence[int]
) -> dict[str, str]:
    """A template's `bos_token` and `eos_token`."""
    ids = {"bos_token": bos, "eos_token": eos}
    texts = {role: tokenizer.id_to_token(v[0]) for role, v in ids.items() if v and tokenizer}
    return {role: text for role, text in texts.items() if text is not None}


class _TokenizerFile(Folder):
    """A tokenizer.json under any name. The files beside it may belong to something else."""

    def find(self, filename: str) -> Path | None:
        if filename != TOKENIZER_FILE:
            return None
        refuse_lfs_pointer(path := Path(self.name))
        return path


def open_tokenizer_source(name: Name) -> Source:
    """A model's files, or a tokenizer's one."""
    if is_gguf(name):
        raise ValueError(f"{name} is a GGUF file; `tensorproof convert` makes a folder of it")
    path = Path(name).expanduser()
    return _TokenizerFile(path) if path.is_file() else open_source(name)

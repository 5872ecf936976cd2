"""Architectures, a file each: the mathematics, the config keys, and the names of the tensors.

A checkpoint only names its family. The code is ours, or the user's: by `register`, or by an entry
point of a package that the user has installed.
"""

import copyreg
import pickle
import re
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from tensorproof.models.config import Config
from tensorproof.models.families.family import WITHOUT_EFFECT, Family
from tensorproof.models.families.multimodal import SECTION

ENTRY_POINT_GROUP = "tensorproof.families"

BUILT_IN: dict[str, Family] = {
    family.model_type: family
    for file in iter_modules(__path__)
    for family in getattr(import_module(f"{__name__}.{file.name}"), "FAMILIES", ())
}
"""By the `model_type` of config.json. A file here adds its own by listing them in `FAMILIES`."""
_registered: dict[str, Family] = {}


def register(family: Family) -> None:
    """Let `load`, `train` and the rest know an architecture of your own, by its `model_type`."""
    if not isinstance(family, Family):
        raise TypeError(f"register: needs a Family, got {type(family).__name__}")
    if not (isinstance(family.model_type, str) and family.model_type and callable(family.build)):
        raise TypeError("register: a Family needs a name, and then a function that builds a module")
    if family.model_type in BUILT_IN:
        raise ValueError(f"register: {family.model_type} is built in; choose another model_type")
    _registered[family.model_type] = family


def find_family(model_type: object) -> Family | None:
    if not isinstance(model_type, str):
        return None
    if family := BUILT_IN.get(model_type) or _registered.get(model_type):
        return family
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    for point in entry_points(group=ENTRY_POINT_GROUP, name=model_type):
        try:
            family = point.load()
        except Exception as error:
            raise ValueError(f"the family {point.value} failed to load: {error}") from error
        if not isinstance(family, Family) or family.model_type != model_type:
            raise ValueError(f"{point.value} must be a Family with the model_type {model_type}")
        register(family)
        return family
    return None


def _reduced(family: Family) -> str | tuple[Any, ...]:
    """One of ours is pickled by its name, since its functions have none."""
    if BUILT_IN.get(family.model_type) is family:
        return find_family, (family.model_type,)
    return family.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


copyreg.pickle(Family, _reduced)


def family_names() -> list[str]:
    return sorted([*BUILT_IN, *_registered])


def family_of(config: Config) -> Family:
    if family := find_family(config.get("model_type")):
        return family
    error = config.invalid("model_type", f"one that is supported ({', '.join(family_names())})")
    raise ValueError(
        f"{error}; an architecture of your own must be registered first, "
        "by `register` or `tensorproof --plugin FILE`"
    )


def own_config(config: Config) -> Config:
    """What a family is to read of a folder's config.json, and what a copy of the model gets."""
    return _without_published_code(_of_text_model(config))


def _without_published_code(config: Config) -> Config:
    """Any other `auto_map` stays, and is refused."""
    classes = config.values.get("auto_map")
    family = find_family(config.values.get("model_type")) if isinstance(classes, dict) else None
    if not (classes and family and family.published_code):
        return config
    known = re.compile(f"(.*--)?({family.published_code})")  # after the name of a repository
    if not all(k == "AutoTokenizer" or known.fullmatch(str(name)) for k, name in classes.items()):
        return config
    return Config(config.path, {k: value for k, value in config.values.items() if k != "auto_map"})


def _of_text_model(config: Config) -> Config:
    """Of a multimodal checkpoint, the config that its text model would have alone. Else itself."""
    held = {
        family.model_type: (family, family.multimodal)
        for family in (BUILT_IN | _registered).values()
        if family.multimodal and family.multimodal.model_type == config.get("model_type")
    }
    if not held:
        return config
    default = next((name for name, (_, whole) in held.items() if whole.is_default), None)
    family, whole = config.section(SECTION).choice("model_type", held, default)
    values = whole.text_values(config, WITHOUT_EFFECT) | {"model_type": family.model_type}
    if family.architecture:
        values["architectures"] = [family.architecture]
    return Config(config.path, values, f"{SECTION}.")


def gguf_families() -> dict[str, list[Family]]:
    """By llama.cpp's names, of which one may serve several."""
    found: dict[str, list[Family]] = {}
    for family in (BUILT_IN | _registered).values():
        if family.gguf:
            found.setdefault(family.gguf.architecture, []).append(family)
    return found

"""A module in memory as a checkpoint, so that it can be saved, converted and trained like one."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from tensorproof import kernels as tp
from tensorproof import nn
from tensorproof.kernels.quantized_matrix import Quantized
from tensorproof.models.config import Config
from tensorproof.models.families.family import WITHOUT_EFFECT, Family, limits_of
from tensorproof.models.formats.assembly import LazyRows
from tensorproof.models.formats.checkpoint import HOST, Checkpoint, named_once
from tensorproof.models.language_model import LanguageModel, evaluating, logits_of
from tensorproof.models.text.chat_template import ChatTemplate
from tensorproof.nn.init import seeded
from tensorproof.nn.state import converted, refuse_faults

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class MemoryCheckpoint(Checkpoint):
    """Work on it is done on a copy of the module, which shares the weights until they change."""

    def __init__(
        self,
        name: str,
        model: LanguageModel,
        config: Config,
        family: Family | None,
        tokenizer: "Tokenizer | None",
        template: Callable[[], ChatTemplate | None],
        ids: tuple[tuple[int, ...], tuple[int, ...]],
        generation_config: Mapping[str, object],
    ) -> None:
        self.name, self.config, self.skeleton = name, config, model.module
        self.vocab_size, self.context = model.vocab_size, model.context
        self._model, self.generation_config = model, generation_config
        self._is_registered = family is not None
        self.family = family or Family(config.values["model_type"], lambda _: model.module)
        self._tokenizer, self._template, (self.bos, self.eos) = tokenizer, template, ids
        self.tensors, self.ties = named_once(model.module)

    def new_module(self, device: str, untied: Collection[str] = ()) -> nn.Module:
        module = copy.deepcopy(self.skeleton)
        slots = module._slots()
        for name in untied:
            module._set(name, copy.copy(slots[name].parameter))
        if not module.trainable_parameters():  # as a merged adapter leaves it
            self._unfreeze(module)
        for parameter, _ in module._slots().values():
            parameter._drop(parameter.dtype, device)
        return module.to(device)

    def _unfreeze(self, module: nn.Module) -> None:
        """All but what its family builds frozen."""
        built = self._built(HOST)._slots() if self._is_registered else {}
        for name, parameter in module.unfreeze().named_parameters():
            if name in built and not built[name].parameter.requires_grad:
                parameter.requires_grad = False

    def _built(self, device: str) -> nn.Module:
        """As a load of its folder would, but without weights."""
        try:
            with tp.default_device(device), nn.without_weights(), seeded(0):
                return self.family.built(self.config)
        except ValueError as error:
            raise ValueError(f"{error}; give Model a `config=` that builds the module") from error

    def stored_dtype(self, name: str) -> tp.DType:
        parameter = self.tensors[name].parameter
        return tp.float32 if parameter.is_quantized else parameter.dtype

    def rows(self, name: str, device: str, dtype: tp.DType) -> LazyRows:
        weight = self.tensors[name].parameter._stored()
        if isinstance(weight, Quantized):
            return LazyRows(weight.shape, weight.form, [weight.map(lambda x: x.to(device))])
        rows = converted(weight.to(device), dtype, name)
        return LazyRows(rows.shape or (1,), dtype, [rows if rows.ndim else rows[None]])

    def _adapted_layers(self) -> list[str]:
        modules = self.skeleton.named_modules()
        return [name for name, m in modules if isinstance(m, nn.Linear) and m.lora_A is not None]

    def require_bare(self) -> None:
        if adapted := self._adapted_layers():
            raise ValueError(
                f"{self.name} has a LoRA adapter on {adapted[0]}; first fold it into the weights, "
                "with nn.merge_lora(model.module)"
            )

    def require_writable(self) -> None:
        self.require_bare()
        if not self._is_registered:
            return
        built = self._built(HOST)
        limits_of(built, self.config)  # which a load reads too
        self.config.refuse_unheeded("model_type", *WITHOUT_EFFECT, *self.family.without_effect)
        wanted, own = built._slots(), self.skeleton._slots()
        faults = {
            "missing": [name for name in wanted if name not in own],
            "unexpected": [name for name in own if name not in wanted],
            "misshapen": [
                n for n in own if n in wanted and own[n].stored_shape != wanted[n].stored_shape
            ],
            "tied only in the module": [
                n for n in self.ties if n in wanted and n not in named_once(built)[1]
            ],
        }
        subject = f"{self.name} is not what {self.family.model_type} builds from its config"
        refuse_faults(f"{subject}, so its folder would not load", faults)
        self.untied = tuple(name for name in named_once(built)[1] if name not in self.ties)
        if not self._computes_as_built():
            raise ValueError(
                f"{subject}: on the same weights the two give other logits, so its folder would "
                "load as another model. Give Model a `config=` that builds it, or none, which "
                "saves the weights for a module of your own"
            )

    def _computes_as_built(self) -> bool:
        """No tensor shows another activation, scale or epsilon, and a folder would lose it."""
        model = self._model
        built = self._built(model.device).eval()
        for name, slot in self.skeleton._slots().items():
            built._set(name, slot.parameter)
        own = dict(self.skeleton.named_modules(remove_duplicate=False))
        for name, layer in built.named_modules():
            layer._move_own(None, model.dtype)
            for precision in ("compute", "out_dtype"):
                if isinstance(dtype := getattr(own.get(name), precision, None), tp.DType):
                    setattr(layer, precision, dtype)
        ids = tp.asarray([model.probe_ids()], device=model.device)
        with evaluating(self.skeleton):
            ours, theirs = (
                tp.cast(logits_of(module, ids), tp.float32) for module in (self.skeleton, built)
            )
        is_finite = tp.isfinite(ours) & tp.isfinite(theirs)  # A model may rule tokens out.
        ours, theirs = tp.where(is_finite, ours, 0), tp.where(is_finite, theirs, 0)
        # The same mathematics in other ops differs by its rounding.
        share = 1e-3 if min(model.dtype.itemsize, model.compute.itemsize) > 2 else 0.05
        return bool(tp.max(tp.abs(ours - theirs)) <= share * tp.max(tp.abs(ours)))

    def tokenizer(self) -> "Tokenizer | None":
        return self._tokenizer

    def chat_template(self) -> ChatTemplate | None:
        return self._template()

"""A new LoRA adapter and its data, in the forms that the training loop asks for."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from tensorproof import kernels as tp
from tensorproof.models import weights
from tensorproof.models.adapter_config import plain_config
from tensorproof.models.adapters import DOWN, UP, Factors, fused, linear_modules, write_adapter
from tensorproof.models.checkpoint import Checkpoint
from tensorproof.models.conversations import read_conversations
from tensorproof.models.gpt import GPT
from tensorproof.models.template import Template
from tensorproof.models.text import TOKENIZER_FILE, check_ids, encode, lines_of, read_text
from tensorproof.models.training import reading
from tensorproof.models.training.data import Corpus
from tensorproof.models.training.recipe import Recipe

RECIPE = Recipe(
    steps=200, batch=4, rate=3e-4, warmup=10, decay=0.0, evaluate_every=50, save_every=50
)


def _target_of(module: str) -> str:
    return module.rpartition(".")[2]


class NewAdapter:
    """It changes the blocks' linear layers that `targets` names, such as q_proj, or all of them."""

    def __init__(self, base: Checkpoint, rank: int, alpha: float, targets: Collection[str]) -> None:
        modules = {name: m for name, m in linear_modules(base).items() if m.layer != "head"}
        known = dict.fromkeys(map(_target_of, modules))
        if unknown := [name for name in targets if name not in known]:
            raise ValueError(
                f"the blocks of {base.name} have no linear layer {unknown[0]!r}; "
                f"choose among {', '.join(known)}"
            )
        chosen = set(targets or known)
        self._modules = {name: m for name, m in modules.items() if _target_of(name) in chosen}
        if rank > (most := max(min(module.piece.shape) for module in self._modules.values())):
            raise ValueError(f"the rank {rank} is past the {most} that these layers can have")
        self._rank, self._scale = rank, alpha / rank
        transposed = any(module.piece.transposed for module in self._modules.values())
        self._config = plain_config(
            base.name, chosen, rank=rank, alpha=alpha, transposed=transposed
        )

    def initial(self, seed: int, device: str) -> dict[str, tp.Tensor]:
        """As PEFT begins: `up` is zero, so the model is at first its base."""
        keys = tp.random.split(tp.random.key(seed, device), len(self._modules))
        factors = {}
        for number, (name, module) in enumerate(self._modules.items()):
            rows, columns = module.piece.shape
            drawn = tp.random.uniform(keys[number], (self._rank, columns))
            factors[name + DOWN] = (2 * drawn - 1) * columns**-0.5
            factors[name + UP] = tp.zeros((rows, self._rank), tp.float32, device)
        return factors

    def assemble(self, trained: Mapping[str, tp.Tensor]) -> dict[str, tp.Tensor]:
        factors = {
            name: Factors(trained[name + DOWN], trained[name + UP] * self._scale)
            for name in self._modules
        }
        return fused(self._modules, factors)

    def export(self, trained: Mapping[str, tp.Tensor], folder: Path) -> None:
        write_adapter(folder, self._config, trained)


def fingerprint(gpt: GPT) -> str:
    """Tells a base from others of its shape, on any device and wherever its files have moved."""
    weight = gpt.parameters[f"blocks.{gpt.config.layers - 1}.attention_out.weight"]
    rows = weights.rows(weight, tp.arange(gpt.config.width, device=gpt.device), tp.float32)
    return hashlib.sha256(rows.numpy().tobytes()).hexdigest()


def read_corpus(base: Checkpoint, path: Path, form: str, context: int, held_out: float) -> Corpus:
    """The file in the base's tokens. `form` is chat, text or lines."""
    corpus = _read(base, path, form, context, held_out)
    largest = max(int(part.ids.max(initial=0)) for part in (corpus.training, corpus.held_out))
    check_ids([largest], base.config.vocab_size)
    return corpus


def _read(base: Checkpoint, path: Path, form: str, context: int, held_out: float) -> Corpus:
    tokenizer = base.tokenizer()
    if tokenizer is None:
        raise FileNotFoundError(f"{base.name} has no {TOKENIZER_FILE}, so it cannot read {path}")
    size = reading.vocab_size_of(tokenizer)
    if form == "chat":
        answers = _answers(Template.of(base, tokenizer), path)
        return Corpus.of_documents(answers, size, context, held_out)
    text = read_text(path)
    if form == "text":
        return Corpus.of_text(reading.text_ids(text, tokenizer), context, held_out)
    # A line begins as a prompt would, and its end is learnt too.
    end = [token for token in base.eos if 0 <= token < size][:1]
    lines = ((encode(tokenizer, line) + end, None) for line in lines_of(text))
    return Corpus.of_documents(lines, size, context, held_out)


def _answers(template: Template, path: Path) -> Iterator[tuple[list[int], list[bool]]]:
    for line, messages in read_conversations(path):
        try:
            answers = [message for message in messages if message["role"] == "assistant"]
            if not answers:
                raise ValueError("no message is the assistant's, so there is nothing to learn")
            if any(answer.get("weight", 1) != 1 for answer in answers):  # as in OpenAI's files
                raise ValueError('an answer has a "weight" other than 1, which is not supported')
            yield template.labelled(messages)
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from error

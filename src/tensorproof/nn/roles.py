"""Which of a language model's matrices are which, as far as their shapes tell."""

from typing import NamedTuple

from tensorproof.kernels.parameter import Parameter
from tensorproof.nn.embedding import Embedding
from tensorproof.nn.experts import ExpertLinear
from tensorproof.nn.linear import Linear
from tensorproof.nn.module import Module


class Roles(NamedTuple):
    tokens: Embedding | None
    head: Linear | None
    linears: dict[str, Linear]  # by their names, the head included
    tables: list[Embedding]
    stacks: dict[str, ExpertLinear]

    @classmethod
    def of(cls, module: Module, vocab_size: int | None = None) -> "Roles":
        """The tokens' table is the first of that size, and the head a layer that gives as many."""
        modules = dict(module.named_modules())
        linears = {name: m for name, m in modules.items() if isinstance(m, Linear)}
        tables = [m for m in modules.values() if isinstance(m, Embedding)]
        tokens = next((t for t in tables if vocab_size in (None, t.num_embeddings)), None)
        size = vocab_size or (tokens and tokens.num_embeddings)
        # One in a list of blocks may have that size by chance.
        unlisted = (m for name, m in linears.items() if not any(map(str.isdigit, name.split("."))))
        heads = [layer for layer in unlisted if layer.out_features == size]
        stacks = {name: m for name, m in modules.items() if isinstance(m, ExpertLinear)}
        return cls(tokens, heads[-1] if heads else None, linears, tables, stacks)

    @property
    def matrices(self) -> set[Parameter]:
        """Those that may be narrower than the activations."""
        weights = {layer.weight for layer in (*self.linears.values(), *self.stacks.values())}
        return weights | {table.weight for table in self.tables}

    @property
    def output_weight(self) -> Parameter | None:
        """The matrix that gives the logits. A module without a head uses the tokens' table."""
        layer = self.head or self.tokens
        return None if layer is None else layer.weight

    @property
    def inner_linears(self) -> dict[str, Linear]:
        return {name: layer for name, layer in self.linears.items() if layer is not self.head}

    @property
    def usual_targets(self) -> dict[str, Linear]:
        """Of an adapter. A router is no linear layer to PEFT, and is best left alone."""
        routers = self.routers
        return {name: layer for name, layer in self.inner_linears.items() if layer not in routers}

    @property
    def routers(self) -> set[Linear]:
        """For each stack, the nearest layers that give a number for each of its experts."""
        found: set[Linear] = set()
        for name, stack in self.stacks.items():
            fitting = {n: m for n, m in self.linears.items() if m.out_features == stack.num_experts}
            owner, near = name, set[Linear]()
            while owner and not near:
                owner = owner.rpartition(".")[0]
                near = {m for n, m in fitting.items() if not owner or n.startswith(f"{owner}.")}
            found |= near
        return found

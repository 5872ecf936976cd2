"""The gated MLP: SwiGLU, or GeGLU with another activation."""

from collections.abc import Callable

from tensorproof import kernels as tp
from tensorproof.nn.linear import Linear, joined_linear
from tensorproof.nn.module import Module


class GatedMLP(Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the names that Llama has."""

    joined = ("gate_proj", "up_proj")

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        bias: bool = False,
        activation: Callable[[tp.Tensor], tp.Tensor] = tp.silu,
    ) -> None:
        self.gate_proj = Linear(embed_dim, hidden_dim, bias)
        self.up_proj = Linear(embed_dim, hidden_dim, bias)
        self.down_proj = Linear(hidden_dim, embed_dim, bias)
        self.activation = activation

    def forward(self, x: tp.Tensor) -> tp.Tensor:
        gate, up = joined_linear(x, (self.gate_proj, self.up_proj))
        y: tp.Tensor = self.down_proj(self.activation(gate) * up)
        return y

"""The parts that the zoo's models share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.errors import InputError
from isotrain.kernels import dropout_add
from isotrain.nn import MoE

INIT_STD = 0.02


class Output(NamedTuple):
    """What the zoo's models return.

    Attributes:
        logits: A score for each class or token.
        loss: The mean cross-entropy plus the weighted balance loss, or None without labels.
        balance: The mean balance loss of a mixture of experts, or else None.

    Examples:
        >>> logits, loss, balance = build("gpt2-nano")(torch.tensor([[1, 2, 3]]))
    """

    logits: Tensor
    loss: Tensor | None = None
    balance: Tensor | None = None


def scored(
    logits: Tensor, labels: Tensor | None, balance: Tensor | None = None, weight: float = 0.0
) -> Output:
    """The output, with the mean cross-entropy over the labels that are not -100."""
    if labels is None:
        return Output(logits, None, balance)
    precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(precise.flatten(0, -2), labels.flatten())
    return Output(logits, loss if balance is None else loss + weight * balance, balance)


class Embedding(nn.Embedding):
    """Starts small: torch's unit variance would give a tied head enormous logits."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int, heads: int, dropout: float, causal: bool = False) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"heads={heads} does not divide width={width}. Choose a divisor.")
        self.head_width, self.dropout, self.causal = width // heads, dropout, causal
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=self.causal
        )
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class MLP(nn.Module):
    """Two layers with a GELU between them."""

    def __init__(self, width: int, hidden: int, approximate: str = "none") -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.activation = nn.GELU(approximate)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(self.activation(self.up(x)))
        return result


class Residual(nn.Dropout):
    """Adds a branch, after dropout, to the stream."""

    def forward(self, stream: Tensor, branch: Tensor) -> Tensor:  # type: ignore[override]
        return dropout_add(branch, stream, self.p, self.training)


class Block(nn.Module):
    """A transformer block that normalises before each branch."""

    def __init__(self, width: int, attention: Attention, mlp: MLP, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = attention
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = mlp
        self.residual = Residual(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.residual(x, self.attention(self.attention_norm(x)))
        result: Tensor = self.residual(x, self.mlp(self.mlp_norm(x)))
        return result


class MoEBlock(nn.Module):
    """`Block` with experts for its MLP. It adds its balance loss to the sum that it is given."""

    def __init__(self, width: int, attention: Attention, moe: MoE, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = attention
        self.moe_norm = nn.LayerNorm(width)
        self.moe = moe
        self.residual = Residual(dropout)

    def forward(self, x: Tensor, balance: Tensor) -> tuple[Tensor, Tensor]:
        x = self.residual(x, self.attention(self.attention_norm(x)))
        mixed, own_balance = self.moe(self.moe_norm(x))
        return self.residual(x, mixed), balance + own_balance


def run_moe_blocks(blocks: nn.ModuleList, x: Tensor) -> tuple[Tensor, Tensor]:
    """The last block's output, and the blocks' mean balance loss."""
    balance = torch.zeros((), device=x.device)
    for block in blocks:
        x, balance = block(x, balance)
    return x, balance / len(blocks)

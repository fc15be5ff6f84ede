"""GPT, its mixture-of-experts form, and BERT. Arguments and labels follow transformers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.errors import InputError
from isotrain.models.layers import (
    MLP,
    Attention,
    Block,
    Embedding,
    MoEBlock,
    Output,
    Residual,
    run_moe_blocks,
    scored,
)
from isotrain.nn import MoE


class TextEmbedding(nn.Module):
    """Token embeddings plus learned positions."""

    def __init__(self, vocab_size: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = Embedding(vocab_size, width)
        self.positions = Embedding(context, width)

    def forward(self, input_ids: Tensor) -> Tensor:
        length, context = input_ids.shape[1], self.positions.num_embeddings
        if length > context:
            raise InputError(
                f"The input has {length} tokens a row, but the model's context is {context}. "
                f"Shorten the rows, or build the model with context={length}."
            )
        positions = torch.arange(length, device=input_ids.device).unsqueeze(0)
        embedded: Tensor = self.tokens(input_ids) + self.positions(positions)
        return embedded


def _next_tokens(labels: Tensor | None) -> Tensor | None:
    """Each position's target. Shifting the labels spares a copy of the logits."""
    return None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100)


class GPT(nn.Module):
    """GPT-2. `labels` are the inputs themselves: the model shifts them.

    Args:
        vocab_size: The number of different tokens.
        context: The most tokens in a row.
        width: The features of each token.
        depth: The number of blocks.
        heads: The attention heads of each block.
        dropout: The rate of every dropout.
        tied: Whether the head shares its weight with the token embedding.

    Examples:
        >>> ids = torch.randint(100, (2, 16))
        >>> GPT(vocab_size=100, width=32, depth=2, heads=4)(ids, labels=ids).loss
    """

    def __init__(
        self,
        vocab_size: int = 50257,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        dropout: float = 0.0,
        tied: bool = True,
    ) -> None:
        super().__init__()
        self.embedding = TextEmbedding(vocab_size, context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(
                width,
                Attention(width, heads, dropout, causal=True),
                MLP(width, 4 * width, approximate="tanh"),
                dropout,
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tied:
            self.head.weight = self.embedding.tokens.weight

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Output:
        x = self.dropout(self.embedding(input_ids))
        for block in self.blocks:
            x = block(x)
        return scored(self.head(self.norm(x)), _next_tokens(labels))


class MoEGPT(nn.Module):
    """GPT with a mixture of experts for each MLP. See `isotrain.nn.MoE` for the routing.

    Args:
        vocab_size: The number of different tokens.
        context: The most tokens in a row.
        width: The features of each token.
        depth: The number of blocks.
        heads: The attention heads of each block.
        experts: As for `isotrain.nn.MoE`.
        top_k: As for `isotrain.nn.MoE`.
        capacity_factor: As for `isotrain.nn.MoE`.
        noise: As for `isotrain.nn.MoE`.
        balance_weight: The factor of the mean balance loss in `loss`.
        dropout: The rate of every dropout.
        tied: Whether the head shares its weight with the token embedding.

    Examples:
        >>> ids = torch.randint(100, (2, 16))
        >>> MoEGPT(vocab_size=100, width=32, depth=2, heads=4, experts=4)(ids).balance
    """

    def __init__(
        self,
        vocab_size: int = 50257,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        experts: int = 8,
        top_k: int = 2,
        capacity_factor: float | None = None,
        noise: float = 0.0,
        balance_weight: float = 0.01,
        dropout: float = 0.0,
        tied: bool = True,
    ) -> None:
        super().__init__()
        self.balance_weight = balance_weight
        self.embedding = TextEmbedding(vocab_size, context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            MoEBlock(
                width,
                Attention(width, heads, dropout, causal=True),
                MoE(width, 4 * width, experts, top_k, capacity_factor=capacity_factor, noise=noise),
                dropout,
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tied:
            self.head.weight = self.embedding.tokens.weight

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> Output:
        x, balance = run_moe_blocks(self.blocks, self.dropout(self.embedding(input_ids)))
        return scored(self.head(self.norm(x)), _next_tokens(labels), balance, self.balance_weight)


class BERTBlock(nn.Module):
    """A transformer block that normalises after each branch."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads, dropout)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = MLP(width, 4 * width)
        self.mlp_norm = nn.LayerNorm(width)
        self.residual = Residual(dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.attention_norm(self.residual(x, self.attention(x, mask)))
        result: Tensor = self.mlp_norm(self.residual(x, self.mlp(x)))
        return result


class BERT(nn.Module):
    """BERT with its masked-token head, for one segment. Unmasked tokens have the label -100.

    Args:
        vocab_size: The number of different tokens.
        context: The most tokens in a row.
        width: The features of each token.
        depth: The number of blocks.
        heads: The attention heads of each block.
        dropout: The rate of every dropout.
        tied: Whether the head shares its weight with the token embedding.

    Examples:
        >>> ids = torch.randint(100, (2, 16))
        >>> BERT(vocab_size=100, width=32, depth=2, heads=4)(ids, attention_mask=ids > 0).logits
    """

    def __init__(
        self,
        vocab_size: int = 30522,
        context: int = 512,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        dropout: float = 0.0,
        tied: bool = True,
    ) -> None:
        super().__init__()
        self.embedding = TextEmbedding(vocab_size, context, width)
        self.embedding_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(BERTBlock(width, heads, dropout) for _ in range(depth))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocab_size)
        if tied:
            self.head.weight = self.embedding.tokens.weight

    def forward(
        self, input_ids: Tensor, labels: Tensor | None = None, attention_mask: Tensor | None = None
    ) -> Output:
        mask = None if attention_mask is None else attention_mask[:, None, None, :].bool()
        x = self.dropout(self.embedding_norm(self.embedding(input_ids)))
        for block in self.blocks:
            x = block(x, mask)
        return scored(self.head(self.transform(x)), labels)

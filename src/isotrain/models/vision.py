"""Image classifiers: ViT, MLP-Mixer and WideNet."""

import torch
from torch import Tensor, nn

from isotrain.errors import InputError
from isotrain.models.layers import (
    INIT_STD,
    MLP,
    Attention,
    Block,
    MoEBlock,
    Output,
    Residual,
    run_moe_blocks,
    scored,
)
from isotrain.nn import MoE


class Patches(nn.Module):
    """Cuts square images into patches and makes a token of each."""

    def __init__(self, image_size: int, patch_size: int, channels: int, width: int) -> None:
        super().__init__()
        if patch_size < 1 or image_size % patch_size:
            raise InputError(
                f"patch_size={patch_size} does not divide image_size={image_size}. "
                "Choose a divisor."
            )
        self.image_shape = (channels, image_size, image_size)
        self.count = (image_size // patch_size) ** 2
        self.project = nn.Conv2d(channels, width, patch_size, stride=patch_size)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape:
            raise InputError(
                f"The images have the shape {tuple(images.shape[1:])}, but the model's `channels` "
                f"and `image_size` make it {self.image_shape}."
            )
        tokens: Tensor = self.project(images).flatten(2).transpose(1, 2)
        return tokens


class Positions(nn.Module):
    """Puts a class token before the patches, and adds learned positions."""

    def __init__(self, patches: int, width: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.table = nn.Parameter(torch.empty(1, patches + 1, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.class_token, std=INIT_STD)
        nn.init.normal_(self.table, std=INIT_STD)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1) + self.table


class ViT(nn.Module):
    """The vision transformer, which classifies from its class token.

    Args:
        image_size: The pixels on each side of an image.
        patch_size: The pixels on each side of a patch.
        channels: The channels of an image.
        classes: The number of logits.
        width: The features of each token.
        depth: The number of blocks.
        heads: The attention heads of each block.
        dropout: The rate of every dropout.

    Examples:
        >>> ViT(32, 4, classes=10, width=32, depth=2, heads=4)(torch.randn(2, 3, 32, 32)).logits
    """

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 16,
        channels: int = 3,
        classes: int = 1000,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.patches = Patches(image_size, patch_size, channels, width)
        self.positions = Positions(self.patches.count, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(width, Attention(width, heads, dropout), MLP(width, 4 * width), dropout)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Output:
        x = self.dropout(self.positions(self.patches(pixel_values)))
        for block in self.blocks:
            x = block(x)
        return scored(self.head(self.norm(x)[:, 0]), labels)


class MixerBlock(nn.Module):
    """One MLP across the patches, then one across the channels."""

    def __init__(self, patches: int, width: int, dropout: float) -> None:
        super().__init__()
        self.token_norm = nn.LayerNorm(width)
        self.token_mlp = MLP(patches, width // 2)
        self.channel_norm = nn.LayerNorm(width)
        self.channel_mlp = MLP(width, 4 * width)
        self.residual = Residual(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.residual(x, self.token_mlp(self.token_norm(x).transpose(1, 2)).transpose(1, 2))
        result: Tensor = self.residual(x, self.channel_mlp(self.channel_norm(x)))
        return result


class Mixer(nn.Module):
    """MLP-Mixer, which classifies from the mean of its patches.

    Args:
        image_size: The pixels on each side of an image.
        patch_size: The pixels on each side of a patch.
        channels: The channels of an image.
        classes: The number of logits.
        width: The features of each token.
        depth: The number of blocks.
        dropout: The rate of every dropout.

    Examples:
        >>> Mixer(32, 4, classes=10, width=32, depth=2)(torch.randn(2, 3, 32, 32)).logits
    """

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 16,
        channels: int = 3,
        classes: int = 1000,
        width: int = 768,
        depth: int = 12,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.patches = Patches(image_size, patch_size, channels, width)
        self.blocks = nn.ModuleList(
            MixerBlock(self.patches.count, width, dropout) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Output:
        x = self.patches(pixel_values)
        for block in self.blocks:
            x = block(x)
        return scored(self.head(self.norm(x).mean(1)), labels)


class WideNet(nn.Module):
    """A ViT whose blocks share one attention and one mixture of experts, but not their norms.

    Args:
        image_size: The pixels on each side of an image.
        patch_size: The pixels on each side of a patch.
        channels: The channels of an image.
        classes: The number of logits.
        width: The features of each token.
        depth: The number of blocks.
        heads: The attention heads of each block.
        hidden: The hidden features of each expert.
        experts: As for `isotrain.nn.MoE`.
        top_k: As for `isotrain.nn.MoE`.
        capacity_factor: As for `isotrain.nn.MoE`.
        noise: As for `isotrain.nn.MoE`.
        balance_weight: The factor of the mean balance loss in `loss`.
        dropout: The rate of every dropout.

    Examples:
        >>> WideNet(32, 4, width=32, depth=2, heads=4, hidden=64)(torch.randn(2, 3, 32, 32)).logits
    """

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 16,
        channels: int = 3,
        classes: int = 1000,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        hidden: int = 4096,
        experts: int = 4,
        top_k: int = 2,
        capacity_factor: float | None = 1.2,
        noise: float = 0.0,
        balance_weight: float = 0.01,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.balance_weight = balance_weight
        self.patches = Patches(image_size, patch_size, channels, width)
        self.positions = Positions(self.patches.count, width)
        self.dropout = nn.Dropout(dropout)
        attention = Attention(width, heads, dropout)
        moe = MoE(width, hidden, experts, top_k, capacity_factor=capacity_factor, noise=noise)
        self.blocks = nn.ModuleList(MoEBlock(width, attention, moe, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Output:
        x = self.dropout(self.positions(self.patches(pixel_values)))
        x, balance = run_moe_blocks(self.blocks, x)
        return scored(self.head(self.norm(x).mean(1)), labels, balance, self.balance_weight)

"""Layers that torch lacks. They are plain modules and know nothing of process groups."""

from isotrain.nn.moe import MoE

__all__ = ["MoE"]

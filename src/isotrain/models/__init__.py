"""The zoo: short, plain PyTorch models that know nothing of parallelism."""

from isotrain.models.language import BERT, GPT, MoEGPT
from isotrain.models.layers import Output
from isotrain.models.presets import PRESETS, build, example_batch
from isotrain.models.vision import Mixer, ViT, WideNet

__all__ = [
    "BERT",
    "GPT",
    "PRESETS",
    "Mixer",
    "MoEGPT",
    "Output",
    "ViT",
    "WideNet",
    "build",
    "example_batch",
]

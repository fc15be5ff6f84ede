"""Lightning's `Trainer` in any layout, with the numbers of one process."""

from isotrain.integrations.lightning.strategy import IsotrainStrategy

__all__ = ["IsotrainStrategy"]

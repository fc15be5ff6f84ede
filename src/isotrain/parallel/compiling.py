"""`compile=True`: compile block by block, so that one graph serves all that are alike."""

import torch
from torch import nn

from isotrain.batch.context import GlobalBatch
from isotrain.parallel.intercept import intercept


def compile_blocks(model: nn.Module, blocks: dict[str, nn.Module], batch: GlobalBatch) -> None:
    for block in blocks.values() or [model]:
        compiled = torch.compile(block.forward)
        intercept(block, lambda _, args, kwargs, run=compiled: run(*args, **kwargs))  # type: ignore[misc]

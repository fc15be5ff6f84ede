"""What a conversion may be asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from isotrain.errors import InputError, suggest
from isotrain.formats.base import dtype_name
from isotrain.formats.mlc.cache import ENCODINGS
from isotrain.formats.mlc.quantization import SCHEMES

TARGETS = ("isotrain", "hf", "orbax", "mlc", "dcp")
CAST_DTYPES = {
    name: dtype
    for dtype, short in (
        (torch.float64, "fp64"),
        (torch.float32, "fp32"),
        (torch.float16, "fp16"),
        (torch.bfloat16, "bf16"),
    )
    for name in (dtype_name(dtype), short)
}


@dataclass(frozen=True)
class Options:
    """The options of `isotrain ckpt convert`, which docs/formats.md describes."""

    to: str
    select: Sequence[str] = ()
    dtype: str | None = None
    rules: Sequence[str] = ()
    weights_only: bool = False
    model: int | None = None
    param_order: Path | None = None
    config_from: str | None = None
    like: str | Path | None = None
    quantize: str | None = None
    encoding: str | None = None
    max_shard_bytes: int | None = None
    force: bool = False

    def __post_init__(self) -> None:
        for flag, value, valid in (
            ("--to", self.to, TARGETS),
            ("--dtype", self.dtype, CAST_DTYPES),
            ("--quantize", self.quantize, SCHEMES),
            ("--encoding", self.encoding, ENCODINGS),
        ):
            if value is not None and value not in valid:
                raise InputError(f"{flag} {value} is not known. {suggest(value, valid)}")
        for flag, given, target in (
            ("--quantize", self.quantize, "mlc"),
            ("--encoding", self.encoding, "mlc"),
            ("--like", self.like, "orbax"),
            ("--max-shard-size", self.max_shard_bytes, "hf"),
        ):
            if given is not None and self.to != target:
                raise InputError(f"{flag} goes only with --to {target}.")
        if self.quantize and self.dtype:
            raise InputError(f"--quantize {self.quantize} sets the dtype, so leave out --dtype.")

    @property
    def inputs(self) -> list[str | Path]:
        """The files and folders that are read beside the source."""
        return list(filter(None, [*self.rules, self.param_order, self.config_from, self.like]))

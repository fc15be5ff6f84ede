"""How a job's processes share the work: one frozen value."""

from __future__ import annotations

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any

from isotrain.errors import InputError, IsotrainWarning, suggest

_COUNTS = ("dp", "replicas", "tp", "depth", "cp", "pp", "ep", "micro")
_MOST = 2**20
_LONGEST_TEXT = 1000
_CHOICES = {
    "tp_mode": ("1d", "2d", "2.5d", "3d"),
    "schedule": ("gpipe", "1f1b", "interleaved", "zero-bubble"),
    "recompute": ("none", "selective", "full"),
    "offload": ("none", "cpu", "disk"),
}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A parallel layout. Processes = dp × tp × cp × pp; `dp` defaults to what is left.

    Args:
        dp: Data-parallel ranks.
        zero: What the data-parallel ranks shard. 0: nothing, as in DDP. 1: optimizer state. 2: also
            gradients. 3: also weights, as in FSDP. By default 1, or 0 for an optimizer that is not
            known to shard cheaply.
        replicas: Shard within `dp / replicas` ranks, and replicate across the groups, as in HSDP.
        tp: Tensor-parallel ranks.
        tp_mode: `1d` as in Megatron, or the grids `2d`, `2.5d` and `3d`.
        depth: The slices of the batch under `2.5d`.
        sp: Sequence parallelism: the `tp` ranks also split norms and residuals.
        cp: Context-parallel ranks, which split the sequence and use ring attention.
        pp: Pipeline stages.
        schedule: `gpipe`, `1f1b`, `interleaved` or `zero-bubble`. By default `1f1b`.
        ep: The data-parallel ranks over which each layer's experts are spread.
        micro: Micro-batches in a step.
        recompute: Activation checkpointing: `none`, `selective` or `full`.
        offload: Where optimizer state lives between steps: `none`, `cpu` or `disk`.
        auto: Let the planner choose. It takes no other key.

    Examples:
        >>> str(Layout(tp=2, zero=3))
        'zero=3,tp=2'
    """

    dp: int | None = None
    zero: int | None = None
    replicas: int = 1
    tp: int = 1
    tp_mode: str = "1d"
    depth: int = 1
    sp: bool = False
    cp: int = 1
    pp: int = 1
    schedule: str | None = None
    ep: int = 1
    micro: int = 1
    recompute: str = "none"
    offload: str = "none"
    auto: bool = False

    def __post_init__(self) -> None:
        self._check_values()
        self._check_tensor_grid()
        self._check_combination()

    @classmethod
    def parse(cls, text: str | Layout) -> Layout:
        """Read comma-separated `key=value` pairs, or `auto`.

        Args:
            text: The pairs. A `Layout` is returned as it is.

        Examples:
            >>> Layout.parse("dp=4,pp=2").processes
            8
        """
        if isinstance(text, Layout):
            return text
        if not isinstance(text, str):
            raise InputError(f"A layout is a Layout or text such as 'dp=2,zero=1', not {text!r}.")
        if len(text) > _LONGEST_TEXT:
            raise InputError(
                f"The layout has {len(text)} characters; the limit is {_LONGEST_TEXT}."
            )
        if text.strip().lower() == "auto":
            return cls(auto=True)
        keys = [field.name for field in dataclasses.fields(cls) if field.name != "auto"]
        values: dict[str, Any] = {}
        for entry in filter(None, (part.strip() for part in text.lower().split(","))):
            key, equals, value = (word.strip() for word in entry.partition("="))
            key = key.replace("-", "_")
            if not equals or "=" in value:
                raise InputError(
                    f"Cannot read {entry!r} in the layout. Write key=value pairs with commas "
                    "between them, as in 'dp=2,zero=1', or 'auto' alone."
                )
            if key not in keys:
                raise InputError(f"Unknown layout key {key!r}. {suggest(key, keys)}")
            if key in values:
                raise InputError(f"The layout gives {key!r} twice. Keep one.")
            values[key] = _read_value(key, value)
        return cls(**values)

    def resolve(self, processes: int) -> Layout:
        """This layout with `dp` filled in. It raises if it does not fit, and warns of an idle
        `zero`.

        Args:
            processes: The world size.

        Examples:
            >>> Layout(tp=2).resolve(8).dp
            4
        """
        layout = self.fitted(processes)
        # One plain process is how people try a script whose settings are meant for many.
        if layout.zero and layout.dp == layout.replicas and processes > 1:
            ranks = "dp / replicas" if layout.replicas > 1 else "dp"
            warnings.warn(
                f"zero={layout.zero} shards nothing in the layout '{layout}': it shards over "
                f"{ranks} ranks, which is 1. Launch with more processes, or leave zero out.",
                IsotrainWarning,
                stacklevel=1,  # From one place, Python shows it once.
            )
        return layout

    def fitted(self, processes: int) -> Layout:
        """This layout with `dp` filled in, or an error if it does not fit `processes`."""
        if processes > _MOST:
            raise InputError(f"{processes} processes are past the limit of {_MOST}.")
        if self.auto:
            return self
        per_copy = self.model_ranks
        if self.dp is None and processes % per_copy:
            lower = processes // per_copy * per_copy
            counts = " or ".join(str(n) for n in (lower, lower + per_copy) if n)
            divisors = ", ".join(str(n) for n in range(1, processes + 1) if processes % n == 0)
            raise InputError(
                f"The layout '{self}' needs a multiple of {per_copy} processes, but the job has "
                f"{processes}. Launch with -n {counts}, or make tp × cp × pp one of {divisors}."
            )
        if self.dp is not None and self.processes != processes:
            raise InputError(
                f"The layout '{self}' needs {self.processes} processes (dp × tp × cp × pp), but "
                f"the job has {processes}. Launch with -n {self.processes}, or leave dp out."
            )
        return dataclasses.replace(self, dp=processes // per_copy)

    @property
    def model_ranks(self) -> int:
        """The processes that together hold one copy of the model."""
        return self.tp * self.cp * self.pp

    @property
    def processes(self) -> int:
        """The processes that the layout needs; without `dp`, the fewest that it can use."""
        return (self.dp or self.replicas * self.ep) * self.model_ranks

    @property
    def tp_grid(self) -> tuple[int, ...]:
        """The tensor ranks as a grid: (tp,), (q, q), (depth, q, q) or (q, q, q)."""
        if self.tp_mode == "1d":
            return (self.tp,)
        if self.tp_mode == "3d":
            return (round(math.cbrt(self.tp)),) * 3
        side = math.isqrt(self.tp // self.depth)
        return (side, side) if self.tp_mode == "2d" else (self.depth, side, side)

    def __str__(self) -> str:
        if self.auto:
            return "auto"
        return ",".join(f"{key}={str(value).lower()}" for key, value in self._given().items())

    def _given(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def _check_values(self) -> None:
        for key in _COUNTS:
            value = getattr(self, key)
            if (type(value) is not int or value < 1) and (key, value) != ("dp", None):
                raise InputError(f"{key}={value} is not valid: give a whole number, 1 or more.")
            if (value or 0) > _MOST:
                raise InputError(f"{key}={value} is past the limit of {_MOST}.")
        if self.zero is not None and (type(self.zero) is not int or not 0 <= self.zero <= 3):
            raise InputError(f"zero={self.zero} is not valid: the stages are 0, 1, 2 and 3.")
        if not isinstance(self.sp, bool):
            raise InputError(f"sp={self.sp} is not valid: give true or false.")
        for key, choices in _CHOICES.items():
            value = getattr(self, key)
            if value not in choices and (key, value) != ("schedule", None):
                raise InputError(f"{key}={value} is not valid. {suggest(str(value), choices)}")

    def _check_tensor_grid(self) -> None:
        if self.depth > 1 and self.tp_mode != "2.5d":
            raise InputError("depth belongs to tp_mode=2.5d. Add that, or leave depth out.")
        if self.tp_mode != "1d" and (math.prod(self.tp_grid) != self.tp or self.tp_grid[-1] < 2):
            power = 3 if self.tp_mode == "3d" else 2
            sizes = " or ".join(f"tp={self.depth * side**power}" for side in (2, 3))
            shape = {"2d": "a square", "2.5d": "depth times a square", "3d": "a cube"}
            raise InputError(
                f"tp_mode={self.tp_mode} needs tp to be {shape[self.tp_mode]}, not {self.tp}. "
                f"Use {sizes}, or tp_mode=1d."
            )
        if self.sp and (self.tp == 1 or self.tp_mode != "1d"):
            raise InputError("sp=true needs tp of 2 or more with tp_mode=1d. Leave sp out.")

    def _check_combination(self) -> None:
        if self.auto and len(self._given()) > 1:
            raise InputError("The layout 'auto' takes no other key.")
        if self.schedule is not None and self.pp == 1:
            raise InputError("schedule needs a pipeline. Add pp=2 or more, or leave schedule out.")
        if self.replicas > 1 and self.zero == 0:
            raise InputError("replicas has no effect with zero=0. Use zero=1, 2 or 3.")
        if self.dp is not None and self.dp % (self.replicas * self.ep):
            given = " × ".join(
                f"{k}={v}" for k in ("replicas", "ep") if (v := getattr(self, k)) > 1
            )
            raise InputError(
                f"{given} does not divide dp={self.dp}. Choose a divisor of {self.dp}, "
                f"or make dp a multiple of {self.replicas * self.ep}."
            )


def _read_value(key: str, text: str) -> Any:
    """The typed value, or the text itself for `Layout` to refuse by name."""
    if key == "sp":
        return _FLAGS.get(text, text)
    if key in _CHOICES:
        return text.replace("_", "-")
    return int(text) if text.isdecimal() and len(text) < 20 else text

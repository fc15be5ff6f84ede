"""The number formats that a run computes in: one frozen value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from isotrain.errors import InputError, suggest

_DTYPES = ("fp32", "bf16", "fp16", "fp8")
_DTYPE_ALIASES = {
    "no": "fp32",
    "none": "fp32",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float8": "fp8",
}
_WEIGHTS = ("float32", "half")
_LISTS = ("allow", "deny")
_COUNTS = ("growth_interval", "hysteresis")
_FACTORS = ("initial_scale", "growth_factor", "backoff_factor", "min_scale", "max_scale")


@dataclass(frozen=True)
class Precision:
    """A mixed-precision policy. The arguments from `initial_scale` on are for fp16 only.

    Args:
        dtype: `fp32`, `bf16`, `fp16` or `fp8`.
        weights: `float32` is autocast over float32 weights. `half` keeps half weights, with float32
            master copies and norms.
        allow: Patterns of module names, or names of operators, to run in the low precision.
        deny: The same, to run in float32.
        initial_scale: The loss scale at the start.
        growth_factor: What the scale is multiplied by when it grows.
        backoff_factor: What the scale is multiplied by after an overflow.
        growth_interval: The steps without an overflow after which the scale grows.
        hysteresis: The overflows after which the scale begins to shrink.
        min_scale: The lowest scale.
        max_scale: The highest scale.

    Examples:
        >>> str(Precision("bf16", weights="half", deny=("lm_head",)))
        'bf16,weights=half,deny=lm_head'
    """

    dtype: str = "fp32"
    _: dataclasses.KW_ONLY
    weights: str = "float32"
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    initial_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    min_scale: float = 1.0
    max_scale: float = 2.0**32

    def __post_init__(self) -> None:
        for key in _LISTS:
            object.__setattr__(self, key, _names(key, getattr(self, key)))
        self._check_policy()
        self._check_scale()

    @classmethod
    def parse(cls, value: str | Mapping[str, Any] | Precision) -> Precision:
        """Read a precision as the launcher and config files give it.

        Args:
            value: Text, a mapping of the fields, or a `Precision`, which is returned as it is.

        Examples:
            >>> Precision.parse("fp16,deny=lm_head,deny=softmax").deny
            ('lm_head', 'softmax')
        """
        if isinstance(value, Precision):
            return value
        if not isinstance(value, str | Mapping):
            raise InputError(f"A precision is a Precision or text such as 'bf16', not {value!r}.")
        keys = [field.name for field in dataclasses.fields(cls)]
        values: dict[str, Any] = {}
        for key, given in _pairs(value) if isinstance(value, str) else value.items():
            key = str(key).lower().replace("-", "_")
            if key not in keys:
                raise InputError(f"Unknown precision key {key!r}. {suggest(key, keys)}")
            if key in _LISTS:
                values[key] = values.get(key, ()) + _names(key, given)
            elif key in values:
                raise InputError(f"The precision gives {key!r} twice. Keep one.")
            else:
                values[key] = _read_value(key, given)
        precision = cls(**values)
        precision._refuse_scale_keys(values)
        return precision

    def __str__(self) -> str:
        parts = [self.dtype]
        for key, value in self._given().items():
            entries = value if key in _LISTS else [str(value).removesuffix(".0")]
            parts += [f"{key}={entry}" for entry in entries]
        return ",".join(parts)

    def _given(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self)[1:])
        return {field.name: value for field, value in values if value != field.default}

    def _check_policy(self) -> None:
        if self.dtype not in _DTYPES:
            raise InputError(
                f"{self.dtype!r} is not a precision. {suggest(str(self.dtype), _DTYPES)}"
            )
        if self.weights not in _WEIGHTS:
            raise InputError(
                f"weights={self.weights} is not valid. {suggest(str(self.weights), _WEIGHTS)}"
            )
        if self.dtype == "fp32" and (keys := self._given().keys() & {"weights", *_LISTS}):
            raise InputError(
                f"{min(keys)} has no effect in fp32. Choose bf16, fp16 or fp8, or leave it out."
            )
        if both := sorted(set(self.allow) & set(self.deny)):
            raise InputError(f"{both[0]!r} is in both allow and deny. Keep it in one.")

    def _check_scale(self) -> None:
        self._refuse_scale_keys(self._given())
        for key in _COUNTS:
            if type(value := getattr(self, key)) is not int or value < 1:
                raise InputError(f"{key}={value} is not valid: give a whole number, 1 or more.")
        for key in _FACTORS:
            if type(value := getattr(self, key)) not in (int, float) or not 0 < value < math.inf:
                raise InputError(f"{key}={value} is not valid: give a number above 0.")
        if self.growth_factor < 1:
            raise InputError(f"growth_factor={self.growth_factor} is not valid: give 1 or more.")
        if self.backoff_factor >= 1:
            raise InputError(f"backoff_factor={self.backoff_factor} is not valid: give below 1.")
        if not self.min_scale <= self.initial_scale <= self.max_scale:
            raise InputError(
                f"initial_scale={self.initial_scale:g} lies outside min_scale={self.min_scale:g} "
                f"and max_scale={self.max_scale:g}. Change one of the three."
            )

    def _refuse_scale_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self.dtype != "fp16" and key in _COUNTS + _FACTORS:
                raise InputError(
                    f"{key} steers the loss scale of fp16, and {self.dtype} has none. Leave it out."
                )


def fp16_with_scale(
    weights: str, scale: Mapping[str, float | None], static: float | None = None
) -> Precision:
    """fp16 with another framework's loss scale, where the bounds that it leaves out give way."""
    if static:
        scale = {"initial_scale": static, "min_scale": static, "max_scale": static}
    values = {key: value for key, value in scale.items() if value}
    initial = values.setdefault(
        "initial_scale", min(Precision.initial_scale, values.get("max_scale", math.inf))
    )
    values.setdefault("min_scale", min(initial, Precision.min_scale))
    values.setdefault("max_scale", max(initial, Precision.max_scale))
    return Precision.parse({"dtype": "fp16", "weights": weights, **values})


def _pairs(text: str) -> list[tuple[str, str]]:
    dtype, *entries = (part.strip() for part in text.split(","))
    pairs = [("dtype", dtype)]
    for entry in filter(None, entries):
        key, equals, value = entry.partition("=")
        if not equals:
            raise InputError(
                f"Cannot read {entry!r} in the precision. After the dtype, write key=value pairs, "
                "and repeat allow or deny for each entry: 'bf16,deny=lm_head,deny=softmax'."
            )
        pairs.append((key.strip(), value.strip()))
    return pairs


def _names(key: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    for name in names:
        if not isinstance(name, str) or not name or "," in name or name != name.strip():
            raise InputError(
                f"{name!r} is not valid in {key}: give one module-name pattern or operator name "
                "for each entry."
            )
    return tuple(dict.fromkeys(names))


def _read_value(key: str, given: Any) -> Any:
    """The typed value, or what was given, for `Precision` to refuse by name."""
    text = str(given).strip().lower()
    if key == "dtype":
        return _DTYPE_ALIASES.get(text, text)
    if key == "weights":
        return text
    try:
        number = float(text)
    except ValueError:
        return given
    return int(number) if key in _COUNTS and number.is_integer() else number

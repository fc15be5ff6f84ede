"""Tell rounding from a fault, and name the likely cause of the first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from isotrain.verify.journal import Entry, Key

Journal = dict[Key, Entry]

# The relative difference that rounding explains, by the coarsest format that a run computes in.
# In float32, a softmax over a large vocabulary alone moves gradients by several 1e-4. float64 gets
# no less than it does because many models compute their softmax or their loss in float32.
_ROUNDING = {"float64": 1e-5, "fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1, "fp8": 3e-1}
_FORMATS = {"float32": "fp32", "complex64": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# A loss is a mean, in which rounding mostly cancels. Near zero it has no scale of its own.
_LOSS_SHARE, _SMALL_LOSS = 0.1, 0.01
_COMPARED = ("start", "batch", "loss", "norm", "gradient", "weight", "log")
_ABSENT = ("only one process gets there", "only the layout gets there")
_NOUNS = {
    "start": "starting value",
    "batch": "batch",
    "loss": "loss",
    "norm": "gradient norm",
    "gradient": "gradient",
    "weight": "updated value",
    "log": "logged value",
}


@dataclass
class Difference:
    """How far one thing is from one process's, relative to its scale."""

    step: int
    kind: str
    name: str | None
    error: float
    is_fault: bool
    detail: str = ""
    # Set where the layout's tensor is one process's times a number.
    factor: float | None = None

    @property
    def subject(self) -> str:
        return f"the {_NOUNS[self.kind]}" + (f" of {self.name}" if self.name else "")


@dataclass
class Step:
    number: int
    rows: int = 0
    losses: list[float] = field(default_factory=list)
    # By kind, the largest difference.
    worst: dict[str, Difference] = field(default_factory=dict)


@dataclass
class Verdict:
    layout: str
    tolerance: float
    steps: list[Step]
    first: Difference | None
    causes: list[str]
    warnings: list[str]


def judge(reference: Journal, ranks: Sequence[Journal], tolerance: float | None) -> Verdict:
    tolerance = tolerance or _tolerance(reference)
    last = max(step for run in (reference, *ranks) for step, kind, _ in run if kind == "weight")
    keys = dict.fromkeys(key for run in (reference, *ranks) for key in run)
    keys = dict.fromkeys(key for key in keys if key[1] in _COMPARED and key[0] <= last)
    steps, faults = [Step(number) for number in range(1, last + 1)], []
    # In the order in which things happened, except that the starting weights come before all.
    for key in sorted(keys, key=lambda key: (key[0], key[1] != "start")):
        step, expected = steps[key[0] - 1], reference.get(key)
        for found in _differences(key, expected, [rank.get(key) for rank in ranks], tolerance):
            faults += [found] * found.is_fault
            known = step.worst.setdefault(found.kind, found)
            step.worst[found.kind] = max(known, found, key=lambda d: (d.is_fault, d.error))
        if expected is not None and key[1] == "loss":
            step.losses.append(expected["value"])
        elif expected is not None and key[1] == "batch":
            step.rows = expected["total"]
    engines = [entry for key, entry in ranks[0].items() if key[1] == "engine"] or [{}]
    heard = (entry for rank in ranks for key, entry in rank.items() if key[1] == "warning")
    warnings = list(dict.fromkeys(entry["message"] for entry in heard))
    first = faults[0] if faults else None
    if first is not None and first.kind == "gradient":
        # A backward pass meets the last parameter first, and a fault spreads from there.
        first = [d for d in faults if (d.step, d.kind) == (first.step, "gradient")][-1]
    causes = [] if first is None else _causes(first, faults, engines[-1], warnings)
    others = [warning for warning in warnings if warning not in causes]
    return Verdict(engines[-1].get("layout", ""), tolerance, steps, first, causes, others)


def _tolerance(reference: Journal) -> float:
    formats = {"float64"}
    for (_, kind, _), entry in reference.items():
        if kind == "engine" and entry["precision"] != "fp32":
            formats.add(entry["precision"])
        elif kind == "autocast":
            formats.add(_FORMATS.get(entry["dtype"], "float64"))
        elif kind == "gradient":
            dtypes = (tensor["dtype"] for tensor in entry["tensors"].values() if tensor)
            formats.update(_FORMATS.get(dtype, "float64") for dtype in dtypes)
    return max(_ROUNDING[name] for name in formats)


def _differences(
    key: Key, expected: Entry | None, found: list[Entry | None], tolerance: float
) -> Iterator[Difference]:
    step, kind, _ = key
    found = found[:1] if kind == "log" else found
    present = [entry for entry in found if entry is not None]
    if expected is None or len(present) < len(found):
        yield Difference(step, kind, None, math.inf, True, _ABSENT[expected is None])
    elif kind == "batch":
        yield from _of_batch(step, expected, present)
    elif kind == "log":
        for name, theirs in expected["values"].items():
            ours = present[0]["values"].get(name, theirs)
            detail = f"{theirs:.8g} in one process, {ours:.8g} in the layout"
            error = _apart(ours, theirs, _SMALL_LOSS)
            yield Difference(step, kind, name, error, error > tolerance, detail)
    elif kind in ("loss", "norm"):
        floor, limit = (_SMALL_LOSS, _LOSS_SHARE * tolerance) if kind == "loss" else (0, tolerance)
        theirs = expected["value"]
        errors = {e["value"]: _apart(e["value"], theirs, floor) for e in present}
        ours = max(errors, key=lambda value: errors[value])
        detail = f"{theirs:.8g} in one process, {ours:.8g} in the layout"
        yield Difference(step, kind, None, errors[ours], errors[ours] > limit, detail)
    else:
        yield from _of_tensors(key, expected["tensors"], [e["tensors"] for e in present], tolerance)


def _apart(ours: float, theirs: float, floor: float) -> float:
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return 0 if math.isfinite(ours) == math.isfinite(theirs) else math.inf
    return _ratio(abs(ours - theirs), max(abs(theirs), floor))


def _ratio(difference: float, scale: float) -> float:
    if not (math.isfinite(difference) and math.isfinite(scale)):
        return math.inf
    return difference / scale if scale else math.inf if difference else 0


def _of_batch(step: int, expected: Entry, found: list[Entry]) -> Iterator[Difference]:
    if (total := found[0]["total"]) != expected["total"]:
        detail = f"{expected['total']} rows in one process, {total} in the layout"
        yield Difference(step, "batch", None, math.inf, True, detail)
    elif expected["rows"] is not None and all(entry["rows"] is not None for entry in found):
        rows = [pair for entry in found for pair in enumerate(entry["rows"], entry["offset"])]
        wrong = sorted({row for row, digest in rows if digest != expected["rows"][row]})
        detail = f"{len(wrong)} of {total} rows, first row {wrong[0]}" if wrong else ""
        yield Difference(step, "batch", None, len(wrong) / max(total, 1), bool(wrong), detail)


def _of_tensors(
    key: Key, expected: dict[str, Entry | None], found: list[Entry], tolerance: float
) -> Iterator[Difference]:
    step, kind, _ = key
    scales = _scales(kind, {name: entry for name, entry in expected.items() if entry}, tolerance)
    for name in dict.fromkeys([*expected, *found[0]]):
        theirs, parts = expected.get(name), [rank.get(name) for rank in found]
        shapes = [_form(entry) for entry in (theirs, *parts)]
        if other := next((shape for shape in shapes if shape != shapes[0]), None):
            detail = f"{shapes[0]} in one process, {other} in the layout"
            yield Difference(step, kind, name, math.inf, True, detail)
        elif theirs is not None and (count := sum(part["count"] for part in parts if part)):
            apart, size, along = map(sum, zip(*(p["sums"] for p in parts if p), strict=True))
            error = _ratio(math.sqrt(apart / count), scales[name])
            difference = Difference(step, kind, name, error, error > tolerance)
            difference.detail = f"by {error:.1e} of its scale"
            # All of the difference lies along one process's tensor.
            if difference.is_fault and size and apart - along**2 / size < 1e-4 * apart:
                difference.factor = 1 + along / size
            yield difference


def _form(entry: Entry | None) -> str:
    return "None" if entry is None else f"of shape {tuple(entry['shape'])}"


def _scales(kind: str, tensors: dict[str, Entry], tolerance: float) -> dict[str, float]:
    """The size of an element, against which each tensor's difference is measured."""

    def typical(names: Sequence[str], what: str = "size") -> float:
        count = sum(math.prod(tensors[name]["shape"]) for name in names)
        return math.sqrt(sum(tensors[name][what] for name in names) / max(count, 1))

    modules = defaultdict(list)
    for name in (name for name, entry in tensors.items() if entry["epsilon"]):
        modules[name.rpartition(".")[0]].append(name)
    overall, scales = typical([name for names in modules.values() for name in names]), {}
    for name, entry in tensors.items():
        own, beside = typical([name]), typical(modules[name.rpartition(".")[0]])
        if not entry["epsilon"]:
            scales[name] = 0.0
        elif kind == "gradient":
            # A gradient that is zero in theory, such as that of attention's key bias, is all
            # rounding, and takes its scale from the weight beside it.
            scales[name] = max(own, beside, overall / 100)
        elif "change" in entry and entry["is_parameter"]:
            # An update is judged by its own size, down to the last digits of the weight.
            scales[name] = typical([name], "change") + 4 * entry["epsilon"] * own / tolerance
        else:
            scales[name] = max(own, beside / 100)
    return scales


def _causes(
    first: Difference, faults: list[Difference], engine: Entry, warnings: list[str]
) -> list[str]:
    if engine.get("own_batches"):
        return [
            "isotrain.accelerate keeps Accelerate's meaning, in which each process has a batch of "
            "its own, so more processes are another experiment. With an Engine they are not."
        ]
    if first.detail in _ABSENT:
        return [_GUESSES["path"]]
    return warnings if warnings and first.kind != "batch" else [_guess(first, faults)]


def _guess(first: Difference, faults: list[Difference]) -> str:
    factors = [d.factor for d in faults if (d.step, d.kind) == (first.step, "gradient")]
    if first.kind in ("loss", "gradient") and factors and None not in factors:
        low, high = (extreme(f or 0 for f in factors) for extreme in (min, max))
        if high - low <= 0.01 * abs(high):
            return (
                f"The gradients are one process's times {high:.4g}. The loss or the gradient is "
                "scaled by something that depends on the layout, such as the number of processes "
                "or of this rank's rows. Remove that factor: isotrain weighs the ranks itself."
            )
    return _GUESSES[first.kind]


_GUESSES = {
    "path": "The script takes another path on several processes. Look for code that depends on the "
    "rank, on their number, or on a value that differs between ranks.",
    "start": "The model starts from other values. Build it from torch's own generator or a fixed "
    "seed, not from the clock, the rank or a generator without a seed.",
    "batch": "The data differs between the runs or between ranks. Look for a data set, a split or "
    "a sampler that depends on the rank, the clock, or a generator without a fixed seed.",
    "loss": "The weights and the batch agree, so the forward pass differs. It may mix the rows of "
    "a batch, use a count of this rank's rows, draw from a generator of its own, or read data that "
    "came from no prepared loader. Compute what needs the whole batch on engine.gather(x).",
    "gradient": "The loss agrees, so the backward pass differs. Look at or after this parameter's "
    "module for a hook or a custom autograd function that mixes rows, and for code that edits "
    "gradients from this rank's values.",
    "log": "The training agrees so far, but this value covers one rank's rows, or depends on the "
    'number of processes. Use Engine(view="global"), or log engine.gather(x).',
    "norm": "The gradients agree, so clipping sees others. Look for a parameter that is in no "
    "prepared model or optimizer.",
    "weight": "The gradients agree, so the update differs. Look for a learning rate or another "
    "setting that depends on the number of processes, and for code that edits weights or buffers "
    "from this rank's values.",
}

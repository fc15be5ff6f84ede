"""A rules file: a YAML or JSON list of rules, applied from the top."""

from pathlib import Path
from typing import Any, Self

import pydantic
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from isotrain.errors import InputError, suggest
from isotrain.formats.rules.patterns import MAX_LENGTH, MAX_WILDCARDS, wildcards

INDEX = "{i}"
_MAX_FILE_BYTES, _MAX_VALUES, _MAX_DEPTH = 2**20, 25_000, 16

_SHIPPED = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}
_OPERATIONS = ("transpose", "reshape", "split", "join", "unstack", "stack", "drop")


class Rule(pydantic.BaseModel, extra="forbid", strict=True):
    match: list[str] = pydantic.Field(min_length=1)
    to: list[str] = []
    ndim: int | None = None
    optional: bool = False
    transpose: bool | list[int] = False
    reshape: list[int] | None = None
    split: int | None = None
    sizes: list[int] | None = None
    join: int | None = None
    unstack: int | None = None
    stack: int | None = None
    drop: bool = False

    @pydantic.field_validator("match", "to", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if problem := self._problem():
            raise ValueError(problem)
        return self

    def _problem(self) -> str | None:
        for name in (*self.match, *self.to):
            if len(name) > MAX_LENGTH or len(wildcards(name)) > MAX_WILDCARDS:
                return f"a name's limits are {MAX_LENGTH} characters and {MAX_WILDCARDS} wildcards"
        given = [k for k in _OPERATIONS if all(getattr(self, k) is not x for x in (None, False))]
        if len(given) > 1:
            return f"it has both {given[0]} and {given[1]}; write one rule for each"
        operation = given[0] if given else "rename"
        if not self.to and operation not in ("transpose", "reshape", "drop"):
            return f"to {operation}, it needs `to`"
        if self.to and self.drop:
            return "`drop` takes no `to`"
        if (len(self.match) > 1) != (operation == "join"):
            return "`match` is a list of several names for `join`, and one name otherwise"
        if (len(self.to) > 1) != (operation == "split"):
            return "`to` is a list of several names for `split`, and one name otherwise"
        if self.sizes is not None and (self.split is None or len(self.sizes) != len(self.to)):
            return "`sizes` goes with `split`, and has one size for each name in `to`"
        known = set(wildcards(self.match[0]))
        if any(set(wildcards(pattern)) != known for pattern in self.match):
            return "the names in `match` must have the same wildcards"
        if operation == "unstack" and (INDEX in known or INDEX not in self.to[0]):
            return f"`unstack` needs {INDEX} in `to`, and not in `match`"
        if operation == "stack" and (INDEX not in known or INDEX in self.to[0]):
            return f"`stack` needs {INDEX} in `match`, and not in `to`"
        known |= {INDEX} if operation == "unstack" else set()
        if unknown := [key for name in self.to for key in wildcards(name) if key not in known]:
            return f"`to` has a {unknown[0].rstrip('0123456789')} that `match` lacks"
        return None


def load_rules(source: str) -> list[Rule]:
    """From a file, or from the name of a set that ships with isotrain."""
    file = Path(source).expanduser()
    if not file.is_file():
        if source not in _SHIPPED:
            raise InputError(f"{source} is no rules file or set. {suggest(source, _SHIPPED)}")
        file = _SHIPPED[source]
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{file} is over the {_MAX_FILE_BYTES} bytes that rules may take.")
    try:
        _check_size(data := file.read_bytes(), file)
        document = YAML(typ="safe", pure=True).load(data)
    except InputError:
        raise
    except (YAMLError, OSError, ValueError, TypeError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"{file} is not valid YAML (names with * or {{ need quotes): {reason}"
        ) from None
    if isinstance(document, dict) and list(document) == ["rules"]:
        document = document["rules"]
    if not isinstance(document, list) or not document:
        raise InputError(f"{file} should be a list of rules, each with `match`.")
    return [_rule(entry, f"{file}, rule {number}") for number, entry in enumerate(document, 1)]


def _check_size(data: bytes, file: Path) -> None:
    """Before anything is built: a few aliases of aliases can stand for billions of values."""
    count, sizes = 0, dict[str, int]()
    opened: list[tuple[str, int]] = []
    for event in YAML(typ="safe", pure=True).parse(data):
        if isinstance(event, events.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, events.NodeEvent):
            opened += [(event.anchor, count)] * isinstance(event, events.CollectionStartEvent)
            count += 1
        if count > _MAX_VALUES or len(opened) > _MAX_DEPTH:
            raise InputError(
                f"{file} is past the limit for rules: {_MAX_VALUES} values, counting what aliases "
                f"stand for, in {_MAX_DEPTH} levels."
            )


def _rule(entry: Any, where: str) -> Rule:
    if not isinstance(entry, dict):
        raise InputError(f"{where}: should be a mapping with `match`.")
    for key in entry.keys() - Rule.model_fields.keys():
        raise InputError(f"{where}: unknown key {key!r}. {suggest(str(key), Rule.model_fields)}")
    try:
        return Rule.model_validate(entry)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = f"`{first['loc'][0]}`: " if first["loc"] else ""
        raise InputError(f"{where}: {key}{first['msg'].removeprefix('Value error, ')}.") from None

"""Rows of numbers with a label, held in memory."""

import math
import re
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.utils.data import TensorDataset

from isotrain.errors import InputError
from isotrain.trainer.data import records
from isotrain.trainer.data.files import note
from isotrain.trainer.data.folders import Files, find_files
from isotrain.trainer.data.records import Record

# How R, pandas, databases and spreadsheets write a missing value.
_MISSING = re.compile(r"|NA|N/A|n/a|<NA>|NaN|nan|NULL|null|\\N|\?|#(N/A|[A-Z/0]+[!?])")
_BOOLEANS = {"true": "1", "false": "0"}


class Table(TensorDataset):
    """`(features, label)` pairs from JSON, CSV, Parquet or Arrow files.

    `features` defaults to every other named column, and a list in one is several features.
    To `classify`, labels that are all whole numbers from 0 are class indices; other labels are
    names, numbered in the order of `classes`, by default sorted. To `regress`, a label is a vector
    of one number.
    """

    def __init__(
        self,
        files: Files,
        label: str = "label",
        features: Sequence[str] | None = None,
        task: Literal["classify", "regress"] = "classify",
        classes: Sequence[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        split: str | None = None,
    ) -> None:
        if classes and task != "classify":
            raise InputError("classes belongs to task=classify. Leave it out.")
        if label.casefold() in map(str.casefold, features or ()):
            raise InputError(f"{label!r} is the label, so it cannot be among the features.")
        self.features, self.classes = list(features or ()), list(map(_name, classes or ()))
        values, labels = array("f"), list[Any]()
        paths = find_files(files, records.SUFFIXES, split)
        for path in paths:
            numbers = _Numbers(decimal)
            wanted = [[label, *self.features]]
            for record in records.read_records(path, wanted, encoding, others=not features):
                self.features = self.features or [name for name in record.values if name != label]
                if len(record.values) > 1 + len(self.features):
                    raise self._surplus(record, label)
                row = [number for name in self.features for number in numbers.read(record, name)]
                if len(row) * len(labels) != len(values):
                    raise record.error(f"{len(row)} numbers, unlike the rows before it.")
                values.extend(row)
                if isinstance(record.values.get(label), list | dict):
                    raise record.error(f"{label!r} has no single value.")
                read = self._class_name if task == "classify" else numbers.read
                labels.append(read(record, label))
            numbers.finish()
        if not values:
            raise InputError(f"{paths[0]} has no row with a feature beside {label!r}.")
        if not features and (ids := {"id", "idx", "index", "level_0"} & {*self.features}):
            note(
                f"{paths[0]}: {min(ids)!r} is a feature. If it only numbers rows, give `features`."
            )
        targets = self._indices(labels) if task == "classify" else labels
        inputs = torch.frombuffer(values, dtype=torch.float32).view(len(labels), -1)
        super().__init__(inputs, torch.tensor(targets))

    def _surplus(self, record: Record, label: str) -> InputError:
        name = next(name for name in record.values if name not in (label, *self.features))
        return record.error(
            f"{name!r} is not in the first row. Add it there, or list the columns to use as "
            "`features`."
        )

    def _class_name(self, record: Record, column: str) -> str:
        name = "" if (value := record.values.get(column)) is None else _name(value)
        if _MISSING.fullmatch(name) and name not in self.classes:
            raise record.error(
                f"{column!r} is {name!r}, a missing label. Remove the row, or if that is a class, "
                "list all as `classes`."
            )
        name = re.sub(r"^(\d+)[.,]0+$", r"\1", name)
        if self.classes and name not in self.classes:
            raise record.error(f"{name[:40]!r} is not among the classes {self.classes}.")
        return name

    def _indices(self, names: list[str]) -> list[int]:
        if not self.classes and all(re.fullmatch("[0-9]{1,9}", name) for name in names):
            return [int(name) for name in names]
        self.classes = self.classes or _distinct(sorted(set(names)))
        indices = {name: index for index, name in enumerate(self.classes)}
        return [indices[name] for name in names]


def _name(value: Any) -> str:
    """Names that look the same are one class, however they are padded or their accents stored."""
    return unicodedata.normalize("NFC", str(value)).strip("\0").strip()


def _distinct(classes: list[str]) -> list[str]:
    """`dog` and `Dog` may be a slip or, as for letters, two classes."""
    seen: dict[str, str] = {}
    for name in classes:
        if (other := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The labels {other!r} and {name!r} differ only in case. Spell them alike, or if "
                "they are two classes, list all as `classes`."
            )
    return classes


class _Numbers:
    """Reads one file's numbers, with a decimal point or comma, and refuses to guess."""

    def __init__(self, decimal: str | None) -> None:
        self._mark, self._certain = decimal, decimal is not None
        self._doubt: InputError | None = None

    def read(self, record: Record, column: str) -> list[float]:
        given = record.values.get(column)
        return [self._one(x, record, column) for x in (given if type(given) is list else [given])]

    def _one(self, given: Any, record: Record, column: str) -> float:
        if isinstance(value := given, str):
            value = _BOOLEANS.get(value.strip().lower(), value).strip().replace("−", "-")
            if mark := next((mark for mark in ",." if mark in value), None):
                self._note(mark, value, record, column)
            value = value.replace(",", ".")
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not abs(number) <= torch.finfo(torch.float32).max:
            found = "empty" if given in (None, "") else f"{str(given)[:40]!r}"
            raise record.error(
                f"{column!r} is {found}, where a finite number was expected. "
                "Mend it, or list the columns to use as `features`."
            )
        return number

    def _note(self, mark: str, text: str, record: Record, column: str) -> None:
        self._mark = self._mark or mark
        if mark != self._mark:
            raise record.error(
                f"{column!r} is {text[:40]!r}, but the file's decimal mark is {self._mark!r}. "
                "Write numbers without a thousands separator."
            )
        if not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            self._certain = True
        elif self._doubt is None:
            self._doubt = record.error(
                f"{column!r} is {text!r}, where the comma may mark decimals or thousands. "
                "Give `decimal: ','`, or write numbers without a thousands separator."
            )

    def finish(self) -> None:
        if self._doubt and not self._certain:
            raise self._doubt

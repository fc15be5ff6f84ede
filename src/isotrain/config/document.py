"""A parsed config file as a tree that remembers lines, and reads values as people type them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from isotrain.errors import InputError, suggest

_TRUE = ("true", "yes", "on", "y", "1")
_FALSE = ("false", "no", "off", "n", "0")


@dataclass(frozen=True)
class Node:
    """A value and where it stands. Scalars stay text until a reader says what it expects.

    That is how `no` can be a precision under one key and false under another. A key that is
    absent reads like one that is null: every reader below returns None for it.
    """

    value: str | list[Node] | dict[str, Node] | None
    file: Path
    line: int = 1  # 0 if the value was never in a file
    name: str = ""

    def __getitem__(self, key: str) -> Node:
        name = f"{self.name}.{key}".lstrip(".")
        return self.entries().get(key) or Node(None, self.file, self.line, name)

    @property
    def given(self) -> bool:
        return self.value is not None

    def error(self, problem: str) -> InputError:
        subject = f"{self.name}: " if self.name else ""
        line = f", line {self.line}" if self.line else ""
        return InputError(f"{self.file}{line}: {subject}{problem}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Add this place to the message of a value that refuses itself."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def entries(self) -> dict[str, Node]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self._expected("keys with values")
        return self.value or {}

    def check_keys(self, valid: Sequence[str]) -> None:
        for key, node in self.entries().items():
            if key not in valid:
                raise node.error(f"unknown key. {suggest(key, valid)}")

    def present(self, *keys: str) -> list[str]:
        """The full names of those `keys` that are set here."""
        return [node.name for key in keys if (node := self[key]).given]

    def plain(self) -> Any:
        """Python values, with the types that the text suggests."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        if self.is_word("true", "false"):
            return self.flag()
        if self.value is None or not math.isfinite(number := _float(self.value)):
            return self.value
        return int(number) if number.is_integer() and "." not in self.value else number

    def is_word(self, *words: str) -> bool:
        return isinstance(self.value, str) and self.value.strip().lower() in words

    def text(self) -> str | None:
        if isinstance(self.value, list | dict):
            raise self._expected("a single value")
        return None if self.value is None else self.value.strip() or None

    def items(self) -> list[Node]:
        """The items of a list, or of comma-separated text."""
        if isinstance(self.value, list):
            return self.value
        parts = filter(str.strip, (self.text() or "").split(","))
        return [Node(part, self.file, self.line, self.name) for part in parts]

    def choice(self, choices: Iterable[str]) -> str | None:
        """One of `choices`, in any case."""
        if (text := self.text()) is None:
            return None
        spelled = {choice.lower(): choice for choice in choices}
        if text.lower() not in spelled:
            raise self.error(f"{text!r} is not valid. {suggest(text.lower(), spelled)}")
        return spelled[text.lower()]

    def flag(self) -> bool | None:
        if self.text() is None:
            return None
        if not self.is_word(*_TRUE, *_FALSE):
            raise self._expected("true or false")
        return self.is_word(*_TRUE)

    def number(self, positive: bool = False) -> float | None:
        """A finite number that is not negative."""
        if (text := self.text()) is None:
            return None
        number = _float(text)
        if not 0 <= number < math.inf or (positive and number == 0):
            raise self._expected("a number above 0" if positive else "a number, 0 or more")
        return number

    def integer(self, least: int = 1, most: int = 2**31) -> int | None:
        if (text := self.text()) is None:
            return None
        number = _float(text)
        if not number.is_integer() or not least <= number <= most:
            span = f"{least} or more" if number <= most == 2**31 else f"{least} to {most}"
            raise self._expected(f"a whole number, {span}")
        return int(number)

    def _expected(self, what: str) -> InputError:
        kinds: dict[type, str] = {list: "a list", dict: "keys with values"}
        found = kinds.get(type(self.value), repr(self.value))
        return self.error(f"expected {what}, not {found}.")


class Keys:
    """The keys of one section of another framework's file, as words with spaces between them.

    Those in `read` are translated, and those in `inert` have no effect here. Each of `sections`
    has keys of its own; one that is also in `inert` is checked and then listed as a whole.
    Any other key is refused, as the framework itself does.
    """

    def __init__(self, read: str = "", inert: str = "", /, **sections: Keys) -> None:
        self.inert = inert.split()
        self.sections = sections
        self.valid = list(dict.fromkeys([*read.split(), *self.inert, *sections]))
        self.read = [key for key in self.valid if key not in self.inert]

    def survey(self, node: Node) -> list[str]:
        """Check the keys at any depth, and list those without effect."""
        self._check(node)
        listed = []
        for key, entry in node.entries().items():
            is_section = key in self.sections and isinstance(entry.value, dict)
            inner = self.sections[key].survey(entry) if is_section else []
            listed += inner if key in self.read else node.present(key)
        return listed

    def _check(self, node: Node) -> None:
        node.check_keys(self.valid)


class OpenKeys(Keys):
    """A section in which the framework ignores unknown keys. Only a likely typo is refused.

    So `inert` needs only the real keys that look like typos.
    """

    prefix = ""  # What the keys may start with, which makes them all look alike.

    def _check(self, node: Node) -> None:
        absent = [key for key in self.read if key not in node.entries()]
        for key, entry in node.entries().items():
            # `_fp16` is how a section is commented out in JSON.
            if key in self.valid or not key[:1].isalpha():
                continue
            word = key.lower().removeprefix(self.prefix)
            if near := get_close_matches(word, absent, 1, 0.8 if len(word) > 5 else 0.75):
                prefix = self.prefix if key.startswith(self.prefix) else ""
                raise entry.error(f"unknown key. Did you mean {prefix + near[0]!r}?")


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return -math.inf

"""Patterns of dotted names: `*` is any text, and `{layer}` is any text without a dot."""

import re
from bisect import bisect_right

from isotrain.errors import InputError

Captures = dict[str, str]

MAX_LENGTH, MAX_WILDCARDS = 1000, 32

_WILDCARD = re.compile(r"(\*|\{\w+\})")


def wildcards(pattern: str) -> list[str]:
    """The key of each wildcard in `Captures`: `{layer}` as it is, and stars as `*0`, `*1`."""
    keys: list[str] = []
    for found in _WILDCARD.findall(pattern):
        keys.append(f"*{sum(key[0] == '*' for key in keys)}" if found == "*" else found)
    return keys


class Pattern:
    """Each wildcard takes as much as it can, from the left.

    A regular expression would do the same in a time that is exponential in their number.
    """

    def __init__(self, text: str) -> None:
        self._keys = wildcards(text)
        self._literals = _WILDCARD.split(text)[::2]
        # A leading `*.` also matches nothing, so that `*.bias` finds a top-level `bias`.
        self._at_top = _WILDCARD.split(text[2:])[::2] if text.startswith("*.") else None

    def match(self, name: str) -> Captures | None:
        texts = _split(name, self._literals, self._keys)
        if texts is None and self._at_top is not None:
            below = _split(name, self._at_top, self._keys[1:])
            texts = None if below is None else ["", *below]
        if texts is None:
            return None
        pairs = list(zip(self._keys, texts, strict=True))
        captures = dict(pairs)
        return captures if all(captures[key] == text for key, text in pairs) else None


def _split(name: str, literals: list[str], keys: list[str]) -> list[str] | None:
    """The text of each wildcard, if `name` is the `literals` with the wildcards between them."""
    if not (name.startswith(literals[0]) and name.endswith(literals[-1])):
        return None
    if not keys:
        return [] if name == literals[0] else None
    # For each wildcard, the places where it may end and leave a rest that matches.
    ends = {len(keys) - 1: [len(name) - len(literals[-1])]}

    def end_of(number: int, start: int) -> int | None:
        is_star, places = keys[number][0] == "*", ends[number]
        dot = -1 if is_star else name.find(".", start)
        count = len(places) if dot < 0 else bisect_right(places, dot)
        return places[count - 1] if count and places[count - 1] >= start + (not is_star) else None

    for number in reversed(range(1, len(keys))):
        found = re.finditer(f"(?={re.escape(literal := literals[number])})", name)
        places = (match.start() for match in found)
        ends[number - 1] = [at for at in places if end_of(number, at + len(literal)) is not None]
    texts, start = [], len(literals[0])
    for number in range(len(keys)):
        if (end := end_of(number, start)) is None:
            return None
        texts.append(name[start:end])
        start = end + len(literals[number + 1])
    return texts


def fill(template: str, captures: Captures) -> str:
    keys = iter(wildcards(template))
    name = _WILDCARD.sub(lambda _: captures[next(keys)], template)
    if len(name) > MAX_LENGTH:
        raise InputError(f"{template!r} gives a name of over {MAX_LENGTH} characters, the limit.")
    return name.removeprefix(".") if template.startswith("*.") else name

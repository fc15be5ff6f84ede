"""Patterns of dotted names: `*` is any text, and `{layer}` is any text without a dot."""

import re

Captures = dict[str, str]

_WILDCARD = re.compile(r"(\*|\{\w+\})")


def wildcards(pattern: str) -> list[str]:
    """The key of each wildcard in `Captures`: `{layer}` as it is, and stars as `*0`, `*1`."""
    keys: list[str] = []
    for found in _WILDCARD.findall(pattern):
        keys.append(f"*{sum(key[0] == '*' for key in keys)}" if found == "*" else found)
    return keys


class Pattern:
    def __init__(self, text: str) -> None:
        self._keys = wildcards(text)
        # A leading `*.` also matches nothing, so that `*.bias` finds a top-level `bias`.
        start, text = (r"(?:(.*)\.)?", text[2:]) if text.startswith("*.") else ("", text)
        pieces = (
            re.escape(piece) if i % 2 == 0 else "(.*)" if piece == "*" else r"([^.]+)"
            for i, piece in enumerate(_WILDCARD.split(text))
        )
        self._regex = re.compile(start + "".join(pieces), re.DOTALL)

    def match(self, name: str) -> Captures | None:
        if (found := self._regex.fullmatch(name)) is None:
            return None
        pairs = list(zip(self._keys, found.groups(""), strict=True))
        captures = dict(pairs)
        return captures if all(captures[key] == text for key, text in pairs) else None


def fill(template: str, captures: Captures) -> str:
    keys = iter(wildcards(template))
    name = _WILDCARD.sub(lambda _: captures[next(keys)], template)
    return name.removeprefix(".") if template.startswith("*.") else name

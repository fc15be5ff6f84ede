"""YAML, JSON and TOML text as a tree of nodes. Nothing in a file is ever run."""

from __future__ import annotations

import re
import tomllib
from bisect import bisect_left
from itertools import accumulate
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml import nodes as yaml_nodes
from ruamel.yaml.error import YAMLError

from isotrain.config.document import Node
from isotrain.errors import InputError
from isotrain.text import encoding_of

_MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 32
PAST_LIMITS = f"past a config's limits: {MAX_VALUES} values, {MAX_DEPTH} levels deep."

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("null", "bool", "int", "float", "str", "seq", "map", "timestamp", "value")
_JSON_STRING_OR_COMMENT = re.compile(
    r"""("(?:[^"\\\n]|\\.)*"?|'[^'\n]*')|//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)|\t""", re.DOTALL
)
_VALUE_START = re.compile(r"[,\[{](?![ \t]*$)|^[ \t]*+[^\s#]", re.MULTILINE)
_TOML_WORD = r"""[ \t]*+([\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""


def parse(path: Path) -> Node:
    """A file's tree. The suffix names the language; without a known one, the text shows it."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".toml":
        return _parse_toml(text, path)
    if suffix == ".json" and not text.strip():  # What a failed export leaves.
        raise InputError(f"{path} is empty, which is not JSON. For the defaults, write {{}}.")
    if suffix in (".json", ".jsonc") or text.lstrip().startswith(("{", "//", "/*")):
        return parse_json(text, path)
    return parse_yaml(text, path)


def read_text(path: Path) -> str:
    """The file's text with plain line ends, in whichever way an editor encoded it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise InputError(
            f"{path} is too large for a config: the limit is {_MAX_BYTES // 1024} KiB."
        )
    text = data.decode(encoding_of(data), "replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. A config is YAML, JSON, TOML or Python.")
    # A no-break space is what text pasted from a web page is indented with.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def parse_yaml(text: str, path: Path, language: str = "YAML") -> Node:
    _refuse_past_limits(text, path)
    # Outside quotes YAML allows a tab where a space separates, but the parser does not.
    text = re.sub(r"(?<=:)\t+|(?<!\t)\t++(?=#|$)", " ", text, flags=re.MULTILINE)
    try:
        documents = [
            document
            for document in YAML(typ="safe", pure=True).compose_all(text)
            if document.tag != _TAG + "null"
        ]
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        problem = problem or str(error).splitlines()[0]
        hint = " Indent with spaces." if "\\t" in problem else ""
        place = Node(None, path, mark.line + 1 if mark else 1)
        raise place.error(f"not valid {language}: {problem}.{hint}") from None
    except RecursionError:
        raise Node(None, path).error(PAST_LIMITS) from None
    if len(documents) > 1:
        place = Node(None, path, documents[1].start_mark.line + 1)
        raise place.error("a second document starts here. A config is one document.")
    if not documents:
        return Node(None, path)
    return _YamlTree(path).node(documents[0], documents[0].start_mark.line + 1, "", 0)


def parse_json(text: str, path: Path) -> Node:
    """JSON with comments and trailing commas. Without the comments, that is YAML."""

    def blank(match: re.Match[str]) -> str:
        return match[1] or " " + "\n" * match[0].count("\n")

    return parse_yaml(_JSON_STRING_OR_COMMENT.sub(blank, text), path, "JSON")


def _parse_toml(text: str, path: Path) -> Node:
    _refuse_past_limits(text, path)
    if text.count(".") > MAX_VALUES or re.search(rf"(?:\.{_TOML_WORD}){{{MAX_DEPTH}}}", text):
        raise Node(None, path, 0).error(PAST_LIMITS)
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        problem = str(error).replace("Cannot overwrite a value", "a key is given twice")
        raise InputError(f"{path} is not valid TOML: {problem}.") from None
    lines: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for key in re.findall(rf"(?:^|[\[{{,.]){_TOML_WORD}(?=[=.\]])", line.partition("#")[0]):
            lines.setdefault(key.strip("\"'"), []).append(number)
    return from_values(data, path, lines)


def from_values(
    value: Any, path: Path, lines: dict[str, list[int]] | None = None, line: int = 1, name: str = ""
) -> Node:
    """Python values as nodes. A key stands on the first of its `lines` from its parent's on."""
    if name.count(".") > MAX_DEPTH:
        raise Node(None, path, line).error(PAST_LIMITS)
    if isinstance(value, dict):
        entries = {}
        for key, item in value.items():
            numbers = (lines or {}).get(key, [])
            own = numbers[at] if (at := bisect_left(numbers, line)) < len(numbers) else line
            entries[str(key)] = from_values(item, path, lines, own, joined(name, key))
        return Node(entries, path, line, name)
    if isinstance(value, list | tuple):
        items = [from_values(item, path, lines, line, name) for item in value]
        return Node(items, path, line, name)
    return Node(None if value is None else str(value), path, line, name)


def joined(name: str, key: Any) -> str:
    """A key's full name, for messages."""
    return f"{name}.{key!s:.100}".removeprefix(".")


def _refuse_past_limits(text: str, path: Path) -> None:
    """The parsers take seconds over a long list, and time quadratic in the depth."""
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", text))
    depths = accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0)
    if max(depths) > MAX_DEPTH or len(_VALUE_START.findall(text)) > MAX_VALUES:
        raise Node(None, path, 0).error(PAST_LIMITS)


class _YamlTree:
    """Turns the parser's nodes into ours, within limits that aliases cannot get around."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0

    def node(self, source: Any, line: int, name: str, depth: int) -> Node:
        place = Node(None, self._path, line, name)
        self._count += 1 + len(source.value) // 256  # Long text counts as several values.
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise Node(None, self._path, line).error(PAST_LIMITS)
        if str(source.tag).removeprefix(_TAG) not in _PLAIN_TAGS:
            raise place.error(f"the tag {source.tag} is not supported. Write a plain value.")
        if isinstance(source, yaml_nodes.MappingNode):
            return Node(self._entries(source, name, depth), self._path, line, name)
        if isinstance(source, yaml_nodes.SequenceNode):
            items = [self.node(v, v.start_mark.line + 1, name, depth + 1) for v in source.value]
            return Node(items, self._path, line, name)
        if source.tag == _TAG + "null":
            return place
        # JSON writes a character beyond U+FFFF as two escapes.
        text = source.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return Node(text, self._path, line, name)

    def _entries(self, source: Any, name: str, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in source.value:
            line = key.start_mark.line + 1
            if key.tag == _TAG + "merge":
                node = self.node(value, line, name, depth + 1)
                for base in node.value if isinstance(node.value, list) else [node]:
                    merged = base.entries() | merged
            elif not isinstance(key, yaml_nodes.ScalarNode):
                raise Node(None, self._path, line, name).error("a key must be a plain word.")
            else:
                node = self.node(value, line, joined(name, key.value), depth + 1)
                if first := entries.get(key.value):
                    raise node.error(f"already given on line {first.line}. Keep one.")
                entries[key.value] = node
        return merged | entries

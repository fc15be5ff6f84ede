"""The values that a Python config assigns, worked out from its syntax. It is never run."""

from __future__ import annotations

import ast
import math
import operator
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from isotrain.config.document import Node
from isotrain.config.syntax import MAX_DEPTH, MAX_VALUES, PAST_LIMITS, joined, read_text
from isotrain.errors import InputError

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


@dataclass(frozen=True)
class _Unknown(Node):
    """An entry that could not be worked out, which matters only to a reader that wants it."""

    cause: InputError = field(kw_only=True)

    def text(self) -> NoReturn:
        raise self.cause

    entries = plain = text


class Assignments:
    """A file's top-level names. Only those that are asked for need to have plain values."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._steps = 0
        self._values: dict[str, list[tuple[int, ast.expr]]] = {}
        self._changed: dict[str, int] = {}
        self._imported: dict[str, int] = {}
        self.used: set[str] = set()
        for statement in self._parse().body:
            self._note(statement)

    @property
    def lines(self) -> dict[str, int]:
        """Each name, with a line that gives it a value."""
        return self._changed | {name: values[0][0] for name, values in self._values.items()}

    def node(self, name: str) -> Node:
        """The value of a setting, which is assigned once or not at all."""
        lines = [line for line, _ in self._values.get(name, [])]
        if len(lines) > 1:
            place = Node(None, self._path, lines[1], name)
            raise place.error(f"already given on line {lines[0]}. Keep one.")
        place = Node(None, self._path, self.lines.get(name, 1), name)
        if name not in self.lines and name not in self._imported:
            return place
        return self._value(self._lookup(name, place, math.inf), place, 0)

    def _parse(self) -> ast.Module:
        text = read_text(self._path)
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(text)
        except SyntaxError as error:
            place = Node(None, self._path, error.lineno or 1)
            raise place.error(f"not valid Python: {error.msg}.") from None
        except (RecursionError, MemoryError):
            raise InputError(f"{self._path} is nested too deeply for a config.") from None

    def _note(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if len(names := [t.id for t in targets if isinstance(t, ast.Name)]) == len(targets):
                for name in names:
                    self._values.setdefault(name, []).append((statement.lineno, statement.value))
                return
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return
        for part in ast.walk(statement):
            if _imports_unknown_names(part):
                raise Node(None, self._path, statement.lineno).error(
                    "import * may bring in settings, and isotrain never runs a config. Import the "
                    "names that you use, and write the settings here."
                )
            if isinstance(part, ast.alias):
                self._imported.setdefault(part.asname or part.name, part.lineno)
            changed = part.func if isinstance(part, ast.Call) else part
            stores = isinstance(getattr(part, "ctx", None), ast.Store | ast.Del)
            if stores or (changed is not part and isinstance(changed, ast.Attribute)):
                while isinstance(changed, ast.Attribute | ast.Subscript):
                    changed = changed.value
                if isinstance(changed, ast.Name) and (stores or changed.id in self._values):
                    self._changed.setdefault(changed.id, changed.lineno)

    def _lookup(self, name: str, place: Node, before: float) -> ast.expr:
        self.used.add(name)
        imported = None if name in self._values else self._imported.get(name)
        if line := self._changed.get(name, imported):
            raise Node(None, self._path, line, name).error(
                "this is set by code, and isotrain never runs a config. Assign the final value."
            )
        values = self._values.get(name, [])
        if not (earlier := bisect_left(values, before, key=lambda assigned: assigned[0])):
            raise place.error(f"{name} has no value above this line. Write the value here.")
        return values[earlier - 1][1]

    def _value(self, source: ast.expr, place: Node, depth: int) -> Node:
        self._steps += 1
        if self._steps > MAX_VALUES or depth > MAX_DEPTH:
            raise place.error(PAST_LIMITS)
        value: str | list[Node] | dict[str, Node] | None
        match source:
            case ast.Constant(value=constant):
                value = None if constant is None else str(constant)
            case ast.Name(id=name):
                return self._value(self._lookup(name, place, source.lineno), place, depth + 1)
            case ast.Attribute(value=ast.Name(id="AMP_TYPE") | ast.Attribute(attr="AMP_TYPE")):
                value = source.attr
            case ast.List(elts=items) | ast.Tuple(elts=items):
                value = [self._value(item, place, depth + 1) for item in items]
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                value = self._entries([(k.arg, k.value, k.lineno) for k in keywords], place, depth)
            case ast.Dict(keys=keys, values=values):
                names = [self._value(k, place, depth + 1).text() if k else None for k in keys]
                lines = [key.lineno if key else place.line for key in keys]
                value = self._entries(zip(names, values, lines, strict=True), place, depth)
            case ast.Subscript(value=owner, slice=index):
                whole, key = (self._value(part, place, depth + 1) for part in (owner, index))
                try:
                    if isinstance(whole.value, list):
                        item: Node = whole.value[key.plain()]
                    else:
                        item = whole.entries()[str(key.text())]
                except (LookupError, TypeError):
                    raise place.error(f"{ast.unparse(source)} does not exist.") from None
                return replace(item, line=place.line, name=place.name)
            case ast.UnaryOp(op=ast.USub(), operand=right):
                value = self._arithmetic(ast.Constant(0), ast.Sub, right, place, depth)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                value = self._arithmetic(left, type(op), right, place, depth)
            case _:
                raise place.error(
                    "this value needs code to run, and isotrain never runs a config. Write it with "
                    "numbers, text, dict(...), arithmetic and names from the lines above."
                )
        return Node(value, self._path, place.line, place.name)

    def _entries(
        self, pairs: Iterable[tuple[str | None, ast.expr, int]], place: Node, depth: int
    ) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for key, source, line in pairs:
            if key is None:  # **other
                entries |= self._value(source, place, depth + 1).entries()
                continue
            inner = Node(None, self._path, line, joined(place.name, key))
            if key in entries:
                raise inner.error(f"already given on line {entries[key].line}. Keep one.")
            try:
                entries[key] = self._value(source, inner, depth + 1)
            except InputError as error:
                if self._steps > MAX_VALUES:
                    raise
                entries[key] = _Unknown("code", self._path, line, inner.name, cause=error)
        return entries

    def _arithmetic(
        self, left: ast.expr, op: type, right: ast.expr, place: Node, depth: int
    ) -> str:
        sides = [self._value(side, place, depth + 1).plain() for side in (left, right)]
        try:
            # In floats, no result can grow without bound.
            result = float(_ARITHMETIC[op](*map(float, sides)))
        except (ArithmeticError, TypeError, ValueError):
            raise place.error("this arithmetic does not give a number.") from None
        return str(result).removesuffix(".0")


def _imports_unknown_names(part: ast.AST) -> bool:
    """Colossal-AI's own modules hold no settings."""
    if not isinstance(part, ast.ImportFrom) or part.names[0].name != "*":
        return False
    return (part.module or "").partition(".")[0] != "colossalai"

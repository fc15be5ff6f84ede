"""The records of chat data sets, in any of their usual forms, as messages with roles."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.errors import suggest
from isotrain.trainer.data.records import Record, read_records

Message = dict[str, Any]

# A whole chat, or a prompt and its reply: OpenAI's and TRL's, ShareGPT's, Alpaca's and Dolly's.
_FORMS = (
    *(["messages"], ["conversations"], ["conversation"]),
    *(
        [p, reply]
        for p in ("prompt", "instruction")
        for reply in ("completion", "output", "response")
    ),
)
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """`replies` are the places of the messages to train on. `options` are for the template."""

    messages: list[Message]
    replies: list[int]
    options: dict[str, Any]
    record: Record


def read_conversations(
    path: Path, columns: Sequence[str] = (), encoding: str | None = None
) -> Iterator[Conversation]:
    """`columns` names that of the messages, or those of a prompt and its reply."""
    forms = [list(columns)] if columns else _FORMS
    for record in read_records(path, forms, encoding, others=True):
        form = next(form for form in forms if form == list(record.values)[: len(form)])
        try:
            yield _conversation(record, form)
        except (ValueError, RecursionError) as error:
            raise record.error(str(error)) from None


def _conversation(record: Record, form: Sequence[str]) -> Conversation:
    values = {name: value for name, value in record.values.items() if value not in (None, "")}
    before: list[Message] = []
    if len(form) == 1:
        trained = _messages(_decoded(values.get(form[0], []), form[0]), form[0])
    else:
        prompt, reply = (values.get(name, "") for name in form)
        for pair in _pairs(_decoded(values.get("history", []), "history")):
            before += _turn("user", pair[0], "history") + _turn("assistant", pair[1], "history")
        if not isinstance(prompt, list):
            extras = [name for name in ("input", "context") if name in values and name not in form]
            parts = [_text(values.get(name, ""), name) for name in (form[0], *extras)]
            prompt = "\n\n".join(filter(str.strip, parts))
        before += _turn("user", prompt, form[0])
        trained = _turn("assistant", reply, form[1])
    messages = before + trained
    if "system" in values and not (messages and messages[0]["role"] == "system"):
        messages = _turn("system", values["system"], "system") + messages
    # A first message answers nothing, and OpenAI's `weight: 0` marks a reply that is only context.
    replies = [
        place
        for place in range(max(len(messages) - len(trained), 1), len(messages))
        if (message := messages[place])["role"] == "assistant"
        and message.get("weight", 1)
        and (message["content"].strip() or message.get("tool_calls"))
        and (messages[place - 1]["content"].strip() or messages[place - 1]["role"] != "user")
    ]
    options = _decoded(values.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(options, dict):
        raise ValueError("'chat_template_kwargs' is not an object.")
    if tools := _decoded(values.get("tools", []), "tools"):
        options = options | {"tools": tools}
    return Conversation(messages, replies, options, record)


def _decoded(value: Any, name: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name!r} is text, but not valid JSON ({error}).") from None


def _pairs(history: Any) -> list[list[Any]]:
    match history:
        case list() if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            return history
    raise ValueError("'history' is not a list of pairs of a prompt and its reply.")


def _turn(role: str, value: Any, name: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(given: Any, name: str) -> list[Message]:
    if not isinstance(given, list):
        raise ValueError(f"{name!r} is not a list of messages.")
    return [_message(each, f"message {n} of {name!r}") for n, each in enumerate(given, 1)]


def _message(given: Any, name: str) -> Message:
    # In Parquet every message has every key, and null for those that it lacks.
    items = given.items() if isinstance(given, dict) else ()
    message = {key.strip().lower(): value for key, value in items if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise ValueError(f'{name} has no role. Write {{"role": "user", "content": "..."}}.')
    if (known := _ROLES.get(role.strip().lower())) is None:
        raise ValueError(f"{name} has the unknown role {role!r}. {suggest(role, _ROLES)}")
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if content is None:
        raise ValueError(f"{name} has no content.")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{name} has the weight {message['weight']!r}. Give 0 or 1.")
    if "tool_calls" in message:
        message["tool_calls"] = [_call(call) for call in _listed(message["tool_calls"])]
    return message | {"role": known, "content": "".join(_text(p, name) for p in _listed(content))}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _call(call: Any) -> Any:
    """OpenAI has a call's arguments as JSON text, which a template would quote again."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            return call | {"function": function | {"arguments": _decoded(text, "arguments")}}
    return call


def _text(value: Any, name: str) -> str:
    match value:
        case str(text) | {"type": "text", "text": str(text)}:
            if re.search("[\ud800-\udfff]", text):
                raise ValueError(f"{name} holds half of a surrogate pair, which is not text.")
            return text.replace("\r\n", "\n").replace("\r", "\n")
        case int() | float() if value == value:
            return json.dumps(value)
    raise ValueError(f"{name} is not text, but {str(value)[:60]}.")

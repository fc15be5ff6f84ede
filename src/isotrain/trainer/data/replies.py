"""A conversation through a chat template, with the places of its replies in the text."""

import dataclasses
import functools
import os
from dataclasses import dataclass
from typing import Any

from isotrain.trainer.data.conversations import Conversation

# For a tokenizer that has none. It is saved with the model, so that inference matches.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)


@dataclass
class Document:
    text: str
    replies: list[tuple[int, int]]


def documents(conversation: Conversation, tokenizer: Any) -> list[Document]:
    """Each reply follows the text that the template gives the model to generate it from.

    That is one document, unless the template rewrites earlier turns, as by dropping reasoning.
    """
    rendered = functools.partial(_rendered, conversation, tokenizer)
    found: list[Document] = []
    for place in conversation.replies:
        prompt, text = rendered(place, prompts=True), rendered(place + 1)
        start = _in_common(prompt, text)
        # A prompt may open the reasoning, which a finished reply lacks. The turns must be the same.
        if start < len(prompt) and start < _in_common(prompt, rendered(place)):
            raise conversation.record.error(
                f"the chat template changes earlier text once message {place + 1} is added, so the "
                "reply cannot be told from the rest. Give another `template`, or `train_on: all`."
            )
        _require_shown(conversation, tokenizer, place, text, start)
        earlier = found.pop().replies if found and text.startswith(found[-1].text) else []
        found.append(Document(text, [*earlier, (start, len(text))]))
    return found


def _require_shown(
    conversation: Conversation, tokenizer: Any, place: int, text: str, start: int
) -> None:
    """A template passes over what it does not know, which would teach the model empty replies."""
    message = conversation.messages[place]
    key = "tool_calls" if message.get("tool_calls") else "content"
    if key == "content" and message[key].strip() in text[start:]:
        return
    without = {"content": ""} | {name: value for name, value in message.items() if name != key}
    blank = dataclasses.replace(conversation, messages=[*conversation.messages[:place], without])
    if _rendered(blank, tokenizer, place + 1) == text:
        raise conversation.record.error(
            f"the chat template leaves out the {key} of message {place + 1}. Give another "
            "`template`."
        )


def whole(conversation: Conversation, tokenizer: Any) -> list[Document]:
    """One document, all of which is trained on."""
    text = _rendered(conversation, tokenizer, len(conversation.messages))
    return [Document(text, [(0, len(text))])]


def _rendered(conversation: Conversation, tokenizer: Any, count: int, prompts: bool = False) -> str:
    options = conversation.options | {"tokenize": False, "add_generation_prompt": prompts}
    try:
        return str(tokenizer.apply_chat_template(conversation.messages[:count], **options))
    except Exception as error:  # A template may raise anything.
        raise conversation.record.error(f"the chat template refuses it: {error}") from None


def _in_common(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)

"""Chats as rows of tokens, with labels on the replies only."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from isotrain.errors import InputError
from isotrain.hooks.base import IGNORED
from isotrain.trainer.data import corpus, records, replies
from isotrain.trainer.data.conversations import Conversation, read_conversations
from isotrain.trainer.data.files import note, open_text
from isotrain.trainer.data.folders import Files, find_files
from isotrain.trainer.data.text import NameOrFolder
from isotrain.trainer.data.tokenizers import load_tokenizer

Array = np.ndarray[Any, Any]

# The cache is words of 32 bits: the tokens, each with this bit if it is a label; for each
# document its length and the place of its first label; and the number of documents.
_LABEL = 1 << 31
_WORD = np.dtype("<u4")
_BATCH = 256


class Chat(Dataset[dict[str, Tensor]]):
    """Rows of `length` tokens from chat or instruction records, through a chat template.

    With `pack`, whole chats share a row, and its `position_ids` start again at each. Batches must
    come from `collate`. In a recipe, `tokenizer` defaults to the pretrained model's.

        chats = Chat(Path("chats.jsonl"), "HuggingFaceTB/SmolLM2-135M-Instruct", length=512)
        loader = DataLoader(chats, batch_size=8, shuffle=True, collate_fn=chats.collate)
    """

    objective = "next"

    def __init__(
        self,
        files: Files,
        tokenizer: NameOrFolder = "",
        length: int = 1024,
        pack: bool = True,
        train_on: Literal["replies", "all"] = "replies",
        template: Path | None = None,
        column: str | Sequence[str] = (),
        encoding: str | None = None,
        cache: Path | None = None,
        split: str | None = None,
    ) -> None:
        columns = [column] if isinstance(column, str) else list(column)
        if length < 2:
            raise InputError(f"length={length} is not valid: a row has 2 tokens or more.")
        if train_on not in ("replies", "all"):
            raise InputError(f"train_on={train_on!r} is not valid: give replies or all.")
        if len(columns) > 2 or len(set(columns)) < len(columns):
            raise InputError("`column` names the messages, or a prompt and its reply.")
        if tokenizer in ("", "bytes"):
            raise InputError("Chats need a `tokenizer`: a model's folder, or its name on the Hub.")
        paths = find_files(files, records.SUFFIXES, split)
        rules = load_tokenizer(tokenizer)
        self.length, self.pack, self._end = length, pack, rules.end
        self.vocab_size, self.tokenizer = rules.size, rules.pretrained
        if not self.tokenizer.is_fast:
            raise InputError(
                f"The tokenizer {tokenizer!r} cannot tell where its tokens lie in a text."
            )
        if template is not None:
            with open_text(template, None) as file:
                self.tokenizer.chat_template = file.read()
        elif not self.tokenizer.chat_template:
            note(f"{tokenizer} has no chat template: using a plain one. See `template`.")
            self.tokenizer.chat_template = replies.PLAIN_TEMPLATE

        settings = self.tokenizer.chat_template, self.tokenizer.special_tokens_map, train_on
        key = ("chat", rules.fingerprint, settings, columns, encoding)
        self.path = corpus.cache_file(paths, key, corpus.cache_folder(cache))
        chats = (chat for path in paths for chat in read_conversations(path, columns, encoding))
        corpus.write_once(self.path, self._tokenised(chats, train_on == "all"))

        words = self._words()
        lengths, firsts = words[-1 - 2 * int(words[-1]) : -1].astype(np.int64).reshape(-1, 2).T
        self._starts, self._lengths = lengths.cumsum() - lengths, lengths.clip(max=length)
        if not len(kept := np.flatnonzero(firsts < length)):
            problem = f"begins within length={length} tokens" if len(lengths) else "was found"
            raise InputError(
                f"{paths[0]}{' and the others' * (len(paths) > 1)}: no reply {problem}."
            )
        if cut := int((lengths > length).sum()):
            note(
                f"{cut} of {len(lengths)} chats are cut at length={length}, and "
                f"{len(lengths) - len(kept)} of those have no reply left. The longest has "
                f"{lengths.max()} tokens."
            )
        rows = _packed(self._lengths[kept], length) if pack else np.arange(len(kept))
        self._documents = kept[rows.argsort(kind="stable")]
        self._bounds = np.concatenate([[0], np.bincount(rows).cumsum()])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row, words = range(len(self))[index], self._words()
        documents = self._documents[self._bounds[row] : self._bounds[row + 1]]
        parts = [words[self._starts[each] :][: self._lengths[each]] for each in documents]
        # The padding is one more document, without labels.
        parts.append(np.full(self.length - sum(map(len, parts)), self._end, _WORD))
        marked = torch.from_numpy(np.concatenate(parts).astype(np.int64))
        tokens = marked % _LABEL
        item = {"input_ids": tokens, "labels": tokens.where(marked >= _LABEL, IGNORED)}
        if self.pack:
            item["position_ids"] = torch.cat([torch.arange(len(part)) for part in parts])
        return item

    def collate(self, rows: list[dict[str, Tensor]]) -> dict[str, Any]:
        """A batch. transformers keeps packed chats apart only when it fills no key-value cache."""
        batch: dict[str, Any] = default_collate(rows)
        if self.pack:
            return batch | {"use_cache": False}
        used = int((batch["labels"] != IGNORED).any(0).nonzero().max()) + 1
        return {name: tensor[:, :used].contiguous() for name, tensor in batch.items()}

    def _words(self) -> Array:
        return np.memmap(self.path, _WORD, "r")

    def _tokenised(self, chats: Iterator[Conversation], trains_all: bool) -> Iterator[bytes]:
        render, index = replies.whole if trains_all else replies.documents, list[bytes]()
        counts, first = Counter[bool](), ""
        while batch := list(itertools.islice(chats, _BATCH)):
            counts.update(bool(chat.replies) for chat in batch)
            first = first or next((chat.record.place for chat in batch if not chat.replies), "")
            documents = [each for c in batch if c.replies for each in render(c, self.tokenizer)]
            marked = self._marked(documents) if documents else []
            sizes = [(len(words), (words >= _LABEL).argmax()) for words in marked]
            index.append(np.array(sizes, _WORD).tobytes())
            yield from (words.tobytes() for words in marked)
        if first:
            note(
                f"Left out {counts[False]} of {counts.total()} records that lack a prompt or a "
                f"reply, as at {first}."
            )
        yield from index
        yield np.array(sum(map(len, index)) // (2 * _WORD.itemsize), _WORD).tobytes()

    def _marked(self, documents: list[replies.Document]) -> list[Array]:
        """The tokens of each, with a mark on those that lie in a reply, even in part."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = self.tokenizer([document.text for document in documents], **options)
        special, found = set(self.tokenizer.added_tokens_decoder), []
        for document, tokens, offsets in zip(
            documents, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            starts, ends = np.array(offsets).reshape(-1, 2).T
            ends = np.maximum(ends, starts + 1)
            marks = np.any(
                [(ends > first) & (starts < last) for first, last in document.replies], 0
            )
            marks[0] = False  # In a packed row, another chat would have to predict it.
            words = np.array(tokens) + _LABEL * marks
            # Where a template leaves a reply open, the model would never learn to stop.
            last = next(
                t for t in reversed(tokens) if self.tokenizer.decode(t).strip() or t in special
            )
            closing = [] if last in special else [self._end + _LABEL]
            found.append(np.concatenate([words, closing]).astype(_WORD))
        return found


def _packed(lengths: Array, room: int) -> Array:
    """Each document's row, by best fit decreasing."""
    rows, numbers = np.empty(len(lengths), np.int64), itertools.count()
    spaces: list[int] = []  # Sorted, each once.
    with_space = defaultdict[int, list[int]](list)
    for document in (-lengths).argsort(kind="stable").tolist():
        length = int(lengths[document])
        if (place := bisect.bisect_left(spaces, length)) == len(spaces):
            space, row = room, next(numbers)
        else:
            row = with_space[space := spaces[place]].pop()
            if not with_space[space]:
                del spaces[place]
        if not with_space[space - length]:
            bisect.insort(spaces, space - length)
        with_space[space - length].append(row)
        rows[document] = row
    return rows

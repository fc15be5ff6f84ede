"""Text packed into rows of equal length, for next-token or masked-token training."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from isotrain.errors import InputError
from isotrain.hooks.base import IGNORED
from isotrain.trainer.data import corpus, records
from isotrain.trainer.data.files import suffix
from isotrain.trainer.data.folders import Files, find_files
from isotrain.trainer.data.tokenizers import load_tokenizer

# A name on the Hub, unless there is a folder of that name beside the recipe.
NameOrFolder = Annotated[str, "name or folder"]
Objective = Literal["next", "masked"]


class Text(Dataset[dict[str, Tensor]]):
    """Rows of `length` tokens from text, JSON, CSV, Parquet or Arrow files, memory-mapped.

    A text file is one document, and so is the `column` of a record. For the `next` objective the
    labels are the inputs, unshifted. For `masked`, a row's masks depend only on its index, so that
    every layout sees the same ones.
    """

    def __init__(
        self,
        files: Files,
        length: int = 128,
        tokenizer: NameOrFolder = "bytes",
        column: str | Sequence[str] = "text",
        objective: Objective = "next",
        mask_rate: float | None = None,
        encoding: str | None = None,
        cache: Path | None = None,
        split: str | None = None,
    ) -> None:
        if length < 2:
            raise InputError(f"length={length} is not valid: a row has 2 tokens or more.")
        if objective not in ("next", "masked"):
            raise InputError(f"objective={objective!r} is not valid: give next or masked.")
        if mask_rate is not None and (objective != "masked" or not 0 < mask_rate <= 1):
            raise InputError("mask_rate needs objective=masked, and a number above 0, up to 1.")
        paths = find_files(files, corpus.SUFFIXES, split)
        if column != "text" and not any(suffix(path) in records.SUFFIXES for path in paths):
            raise InputError(f"{paths[0]} is plain text, which has no `column`. Leave that out.")
        rules = load_tokenizer(tokenizer)
        if objective == "masked" and rules.mask is None:
            raise InputError(f"The tokenizer {tokenizer!r} has no mask token, which masking needs.")
        self.length, self.objective, self.mask_rate = length, objective, mask_rate or 0.15
        self.vocab_size, self.mask_token, self.tokenizer = rules.size, rules.mask, rules.pretrained
        self._dtype = corpus.token_dtype(rules)
        self.path = corpus.tokenised(paths, rules, column, encoding, corpus.cache_folder(cache))
        self.token_count = self.path.stat().st_size // self._dtype.itemsize
        if self.token_count < length:
            raise InputError(
                f"{paths[0]}{' and the others' * (len(paths) > 1)}: {self.token_count} tokens, "
                f"too few for a row of length={length}."
            )

    @functools.cached_property
    def tokens(self) -> np.ndarray[Any, Any]:
        return np.memmap(self.path, self._dtype, "r")

    def __getstate__(self) -> dict[str, Any]:
        # A loader's workers map the file again, where pickling would copy it.
        return {key: value for key, value in vars(self).items() if key != "tokens"}

    def __len__(self) -> int:
        return self.token_count // self.length

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = range(len(self))[index]
        inputs = self.tokens[row * self.length : (row + 1) * self.length].astype(np.int64)
        labels = inputs.copy()
        if self.objective == "masked":
            assert self.mask_token is not None
            random = np.random.default_rng(row)
            order = random.permutation(self.length)
            chosen, spared = np.split(order, [max(1, round(self.mask_rate * self.length))])
            labels[spared] = IGNORED
            # BERT's shares: 80% masked, 10% replaced at random, 10% left as they are.
            draws = random.random(len(chosen))
            inputs[chosen[draws < 0.9]] = random.integers(self.vocab_size, size=(draws < 0.9).sum())
            inputs[chosen[draws < 0.8]] = self.mask_token
        return {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(labels)}


def python_docs(
    length: int = 128,
    tokenizer: NameOrFolder = "bytes",
    objective: Objective = "next",
    mask_rate: float | None = None,
    cache: Path | None = None,
) -> Text:
    """The language reference that Python ships for `help`: under a megabyte of English."""
    from pydoc_data.topics import topics

    # Many topics repeat parts of others, which would put training text among the held-out rows.
    paragraphs = dict.fromkeys(part for key in sorted(topics) for part in topics[key].split("\n\n"))
    data = "\n\n".join(paragraphs).encode()
    path = corpus.cache_folder(cache) / f"python-docs-{xxhash.xxh3_64_hexdigest(data)}.txt"
    corpus.write_once(path, [data])
    return Text(path, length, tokenizer, objective=objective, mask_rate=mask_rate, cache=cache)

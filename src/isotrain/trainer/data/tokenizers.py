"""What packing text needs from a tokenizer: raw bytes, or one of transformers'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from isotrain.errors import InputError
from isotrain.extras import require


@dataclass(frozen=True)
class Tokenizer:
    """`end` closes each document. `fingerprint` changes whenever the tokens would."""

    encode: Callable[[list[str]], Sequence[Sequence[int]]]
    size: int
    end: int
    mask: int | None
    fingerprint: str
    pretrained: Any = None


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, or the tokenizer in a model's folder or under its name on the Hub."""
    if name == "bytes":
        return Tokenizer(lambda texts: [t.encode() for t in texts], 258, 256, 257, "bytes")
    transformers = require("transformers", "transformers", f"The tokenizer {name!r}")
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer {name!r}: {error}") from None
    end = theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id
    if end is None:
        raise InputError(f"The tokenizer {name!r} has no eos_token or sep_token to end documents.")
    backend = getattr(theirs, "backend_tokenizer", None)
    rules = backend.to_str() if backend else repr(sorted(theirs.get_vocab().items()))

    def encode(texts: list[str]) -> Sequence[Sequence[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        tokens: list[list[int]] = theirs(texts, **options)["input_ids"]
        return tokens

    fingerprint = xxhash.xxh3_128_hexdigest(f"{end} {rules} {theirs.chat_template}".encode())
    return Tokenizer(encode, len(theirs), end, theirs.mask_token_id, fingerprint, theirs)

"""Hugging Face Hub names, resolved to files of the cache that transformers also uses."""

import fnmatch
import glob
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from time import sleep
from typing import Any

from isotrain.errors import InputError, IsotrainError
from isotrain.extras import require
from isotrain.formats import side_files
from isotrain.formats.untrusted import read_json

_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
# In transformers' order of preference, then peft's, diffusers' and MLC's.
_WEIGHTS = """model.safetensors model.safetensors.index.json pytorch_model.bin
    pytorch_model.bin.index.json adapter_model.safetensors adapter_model.bin
    diffusion_pytorch_model.safetensors diffusion_pytorch_model.safetensors.index.json
    tensor-cache.json ndarray-cache.json"""
_ATTEMPTS = 5
_LONGEST_WAIT = 300  # The Hub counts requests over five minutes.

Fetch = Callable[[list[str]], Path]
"""Brings these files and the side files, as far as they exist, and gives their folder."""


def is_hub_name(text: str) -> bool:
    """True for `owner/name[@revision]`, unless `owner` is a folder here and so it is a typo."""
    return "/" in text and bool(_NAME.fullmatch(text)) and not Path(text.split("/")[0]).exists()


def download(name: str) -> Path:
    """The file or index of one kind of weights, with its shards, config and tokenizer beside it."""

    def choose(files: Collection[str], fetch: Fetch) -> Path:
        if not (first := next((file for file in _WEIGHTS.split() if file in files), None)):
            raise InputError(f"{name} on the Hub has no safetensors, PyTorch or MLC weights.")
        index = fetch([first]) / first
        return fetch([first, *_shards(index)]) / first if index.suffix == ".json" else index

    return _resolve(name, choose)


def download_side_files(name: str) -> Path:
    return _resolve(name, lambda files, fetch: fetch(["config.json"]))


def _shards(index: Path) -> list[str]:
    match read_json(index):
        case {"weight_map": dict(files)}:
            return sorted(set(map(str, files.values())))
        case {"records": list(shards)}:
            return [str(shard.get("dataPath")) for shard in shards if isinstance(shard, dict)]
    return []  # Its reader will say what is wrong.


def _resolve(name: str, choose: Callable[[Collection[str], Fetch], Path]) -> Path:
    """From the Hub if it answers, else from the cache, else from the Hub after a wait."""
    hub = require("huggingface_hub", "hub", f"{name} does not exist here. As a Hub name, it")
    repo, _, revision = name.partition("@")
    where = {"repo_id": repo, "revision": revision or None}

    def fetch(wanted: list[str]) -> Path:
        top = [file for file in files if "/" not in file]
        sides = (file for pattern in side_files.PATTERNS for file in fnmatch.filter(top, pattern))
        patterns = [glob.escape(file) for file in (*wanted, *sides, "mlc-chat-config.json")]
        return Path(hub.snapshot_download(**where, allow_patterns=patterns))

    def cached(wanted: list[str]) -> Path:
        if not all((folder / file).exists() for file in wanted):
            raise FileNotFoundError
        return folder

    attempt = 0
    while True:
        try:
            files = [file.rfilename for file in hub.HfApi().model_info(**where).siblings]
            return choose(files, fetch)
        except InputError:
            raise
        except Exception as error:  # Its HTTP client's errors share no narrower base.
            failure = error
        try:
            folder = Path(hub.snapshot_download(**where, allow_patterns=[], local_files_only=True))
            return choose([file.name for file in folder.iterdir()], cached)
        except (OSError, ValueError):
            sleep(_wait(name, failure, attempt := attempt + 1))


def _wait(name: str, error: BaseException, attempt: int) -> int:
    """The seconds until the next attempt. Raises if there is no point in one."""
    while getattr(error, "response", None) is None and error.__cause__:
        error = error.__cause__
    response: Any = getattr(error, "response", None)
    status, headers = (0, {}) if response is None else (response.status_code, response.headers)
    if headers.get("X-Error-Code") == "GatedRepo":
        raise InputError(
            f"{name} is gated. Ask for access on its page on the Hub, then log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if status != 429 and status < 500:
        reason = " ".join(str(error).split())
        raise InputError(f"{name} is not here or in the cache, nor did the Hub give it: {reason}")
    limit = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    asked = limit[1] if limit else headers.get("Retry-After", "")
    seconds: int = int(asked) if asked.isdecimal() else 2**attempt
    if attempt == _ATTEMPTS or seconds > _LONGEST_WAIT:
        raise IsotrainError(
            f"The Hub is busy or down: after {attempt} attempt(s) to get {name}, it answers "
            f"{status}. Try again later, or download the model first."
        )
    print(f"The Hub answers {status} for {name}. Trying again in {seconds} s.", file=sys.stderr)
    return seconds

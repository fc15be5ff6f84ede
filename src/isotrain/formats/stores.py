"""The requests that checkpoints make of an object store, through obstore.

obstore repeats what is throttled, cut off or timed out. Here its errors lose their credentials,
and a write whose answer was lost is told from one that failed.
"""

import errno
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from isotrain import environment, observer
from isotrain.errors import IsotrainError
from isotrain.extras import require

P = ParamSpec("P")
T = TypeVar("T")

SCHEMES = ("s3", "gs", "az")

_PART_BYTES, _MOST_PARTS = 2**24, 9000  # The stores allow 10,000.
_RANGE_BYTES = 2**22
_AT_ONCE = _REPEATS = 4
_UPLOAD = "isotrain"  # The name of an object's metadata that says which upload made it.
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN)")


class StoreError(IsotrainError):
    """A request failed. That says nothing of what the store holds, so it is no `OSError`."""


class CutOff(StoreError):
    """An answer broke off, which obstore does not always take as a reason to ask again."""


def persistently(request: Callable[P, T]) -> Callable[P, T]:
    """For what is safe to repeat."""

    def repeated(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_REPEATS):
            with suppress(CutOff):
                return request(*args, **kwargs)
        return request(*args, **kwargs)

    return repeated


class Bucket:
    def __init__(self, url: str) -> None:
        self._url = url
        self._obstore = require("obstore", "cloud", url)
        with self._asking(""):
            # Only an endpoint that the user has written with http:// is affected.
            self._store = self._obstore.store.from_url(url, client_options={"allow_http": True})

    def size(self, key: str) -> int:
        with self._asking(key):
            return int(self._store.head(key)["size"])

    @persistently
    def listing(self, prefix: str) -> dict[str, int | None]:
        """The size of each object directly under `prefix`, and None for each folder."""
        with self._asking(prefix, may_be_absent=False):
            found = self._store.list_with_delimiter(prefix or None)
        sizes = {entry["path"]: entry["size"] for entry in found["objects"]}
        sizes |= dict.fromkeys(found["common_prefixes"])
        # Consoles make a folder as an empty object of its name.
        return {key.rpartition("/")[2]: size for key, size in sizes.items() if key != prefix}

    @persistently
    def read(self, key: str) -> bytes:
        with self._asking(key):
            return bytes(self._store.get(key).bytes())

    def read_into(self, key: str, start: int, buffer: memoryview) -> None:
        @persistently
        def fetch(at: int) -> None:
            part = buffer[at : at + _RANGE_BYTES]
            with self._asking(key):
                part[:] = self._store.get_range(key, start=start + at, length=len(part))

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(fetch, range(0, len(buffer), _RANGE_BYTES)))

    def version(self, key: str) -> Any:
        """The condition under which `put` finds the object as it is now."""
        try:
            with self._asking(key):
                found = self._store.head(key)
        except FileNotFoundError:
            return "create"
        return {name: found[name] for name in ("e_tag", "version") if found[name] is not None}

    def put(self, key: str, data: bytes, condition: Any = "overwrite") -> None:
        if observer.current().is_trial:
            return
        # obstore does not repeat a conditional request that may have arrived.
        for attempts_left in reversed(range(1 if condition == "overwrite" else _REPEATS)):
            try:
                with self._asking(key, may_be_absent=False):
                    self._store.put(key, data, mode=condition, use_multipart=False)
                return
            except StoreError:
                with suppress(FileNotFoundError):
                    if self.read(key) == data:
                        return
                if not attempts_left or self.version(key) != condition:
                    raise

    def upload(self, key: str, size: int) -> "Upload":
        return Upload(self, key, size)

    @persistently
    def delete(self, keys: list[str]) -> None:
        if keys and not observer.current().is_trial:
            with suppress(FileNotFoundError), self._asking(keys[0]):
                self._store.delete(keys)

    @contextmanager
    def _asking(self, key: str, may_be_absent: bool = True) -> Iterator[None]:
        url = f"{self._url}/{key}"
        try:
            yield
            return
        except Exception as error:
            is_absent, reason = isinstance(error, FileNotFoundError), _reason(error)
        # Out here, so that the original error, which may quote a key or a token, is not attached.
        if is_absent and may_be_absent:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
        raise (CutOff if "response body" in reason else StoreError)(
            f"A request for {url} failed: {reason}. Check the bucket, the network, and the "
            "variables for the store's credentials, region and endpoint."
        )


class Upload:
    """An object that is sent in equal parts, and appears only if `close` is called."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._token = bucket, key, secrets.token_hex(8)
        self._writer = bucket._obstore.open_writer(
            bucket._store,
            key,
            attributes={_UPLOAD: self._token},
            buffer_size=max(_PART_BYTES, size // _MOST_PARTS),
            max_concurrency=_AT_ONCE,
        )

    def write(self, data: bytes | memoryview) -> None:
        if not observer.current().is_trial:
            with self._bucket._asking(self._key, may_be_absent=False):
                # obstore would send all parts of one write at once.
                for at in range(0, len(data), _PART_BYTES):
                    self._writer.write(data[at : at + _PART_BYTES])

    def close(self) -> None:
        if observer.current().is_trial:
            return
        try:
            with self._bucket._asking(self._key, may_be_absent=False):
                self._writer.close()
        except StoreError:
            # If only the answer was lost, the repeated request finds no upload to complete.
            with suppress(FileNotFoundError), self._bucket._asking(self._key):
                found = self._bucket._store.get(self._key, options={"head": True})
                if found.attributes.get(_UPLOAD) == self._token:
                    return
            raise


def bucket(url: str) -> Bucket:
    return _bucket(url, os.getpid())


@functools.cache
def _bucket(url: str, process: int) -> Bucket:
    """One for each process, since a forked child must not share its parent's connections."""
    return Bucket(url)


def _reason(error: Exception) -> str:
    """The first line, less what a store may echo of a request: its body, and a URL's secrets."""
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    line = re.split(r"[\n<{]", text, maxsplit=1)[0]
    line = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", line)
    for name, value in environment.snapshot().items():
        if _SECRET_NAME.match(name) and len(value) > 3:
            line = line.replace(value, f"${name}")
    return line.rstrip(" :.") + (f" ({code[1]})" if code else "")

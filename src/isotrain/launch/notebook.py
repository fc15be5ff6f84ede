"""Runs a function on several ranks, from a notebook or any other Python process."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import cloudpickle

from isotrain import environment
from isotrain.errors import InputError
from isotrain.launch.outcome import JobFailed
from isotrain.launch.start import launch
from isotrain.layout import Layout

T = TypeVar("T")


def notebook_launcher(
    function: Callable[..., T],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    *,
    layout: str | Layout | None = None,
    precision: str | None = None,
    config: str | Path | None = None,
    max_restarts: int | None = None,
    env: Mapping[str, object] | None = None,
) -> T:
    """Call `function(*args)` on each rank of a new job, and return rank 0's result.

    The ranks are new processes, which get copies of the function and of the globals that it uses.
    So it does not matter what this process has already done with torch or with its GPUs.

    Args:
        function: Makes an Engine and trains.
        args: Its arguments.
        num_processes: The ranks, all on this host. The default is that of `isotrain launch`.
        layout: As for `isotrain launch`.
        precision: As for `isotrain launch`.
        config: As for `isotrain launch`.
        max_restarts: How often to start again after a failure.
        env: Environment variables for the ranks.

    Examples:
        >>> notebook_launcher(lambda: Engine().num_processes, num_processes=2)
        2
    """
    if not callable(function):
        raise InputError(f"notebook_launcher takes a function, not {type(function).__name__}.")
    try:
        call = cloudpickle.dumps((function, tuple(args)))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot copy the function to the ranks: {error}. It has an argument or uses a global "
            "that cannot be pickled. Make that object inside the function."
        ) from error
    with (
        tempfile.TemporaryDirectory(prefix="isotrain-") as name,
        _relayed(sys.stdout) as stdout,
        _relayed(sys.stderr) as stderr,
    ):
        (Path(name) / "call").write_bytes(pickle.dumps((sys.path, call)))
        launch(
            ["-m", __name__, name],
            num_processes,
            layout=layout,
            precision=precision,
            config=config,
            max_restarts=max_restarts,
            env=env,
            stdout=stdout,
            stderr=stderr,
        )
        if not (file := Path(name) / "result").exists():
            raise JobFailed("rank 0 exited before the function returned.", 0)
        result: T = pickle.loads(file.read_bytes())
    return result


@contextlib.contextmanager
def _relayed(stream: TextIO) -> Iterator[int]:
    """A descriptor whose text goes to `stream`, which in a notebook is the cell's output."""
    source, sink = os.pipe()

    def relay() -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := os.read(source, 1 << 16):
            stream.write(decoder.decode(data))
            stream.flush()
        os.close(source)

    thread = threading.Thread(target=relay, name="isotrain-output", daemon=True)
    thread.start()
    try:
        yield sink
    finally:
        os.close(sink)
        # A daemon that a rank started may hold the pipe open.
        thread.join(5)


def _call(folder: Path) -> None:
    sys.path[:], call = pickle.loads((folder / "call").read_bytes())
    function, args = pickle.loads(call)
    is_main = environment.membership().rank == 0
    result = function(*args)
    if is_main:
        (folder / "result").write_bytes(cloudpickle.dumps(result))


if __name__ == "__main__":
    _call(Path(sys.argv[1]))

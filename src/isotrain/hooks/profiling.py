"""One profiler trace of all ranks, in the Chrome trace format that Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from isotrain.checkpoint.agreement import on_main
from isotrain.formats.files import locate
from isotrain.hooks.base import Run, Window

if TYPE_CHECKING:
    from isotrain.engine import Engine

_FLOW_PHASES = ("s", "t", "f")


@contextlib.contextmanager
def profile(engine: Engine, path: str | Path, **options: Any) -> Iterator[torch.profiler.profile]:
    """Profile the `with` block on every rank, and write one trace that Perfetto opens.

    Args:
        engine: The job's Engine.
        path: The file to write.
        **options: For `torch.profiler.profile`.

    Examples:
        >>> with profile(Engine(), "trace.json"):
        ...     model(**batch).loss.backward()
    """
    with torch.profiler.profile(**options) as profiler:
        yield profiler
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(own))
        engine.mesh.rollcall.meet_data("the end of a profile")
        traces = engine.mesh.host_world.gather_objects(zlib.compress(own.read_bytes(), 1))

    def write() -> None:
        texts = (zlib.decompress(trace).decode(errors="replace") for trace in traces)
        events = list(_merged(json.loads(text, strict=False) for text in texts))
        locate(path).parent.mkdir(parents=True, exist_ok=True)
        locate(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    on_main(engine.mesh.host_world, f"Writing the profile {path}", write)


def _merged(traces: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The events on one clock, with the ids that ranks have in common made distinct."""
    processes: dict[tuple[int, Any], int] = {}
    flows: dict[tuple[int, Any], int] = {}
    origin = None
    for rank, trace in enumerate(traces):
        base = trace.get("baseTimeNanoseconds", 0)
        origin = base if origin is None else origin
        events = trace["traceEvents"]
        # The profiler names every possible device, and puts its own marks under names.
        busy = {e["pid"] for e in events if e.get("ph") == "X" and isinstance(e["pid"], int)}
        for event in events:
            if event.get("pid") not in busy:
                continue
            event["pid"] = processes.setdefault((rank, event["pid"]), len(processes) + 1)
            if "ts" in event:
                event["ts"] += (base - origin) / 1000
            if event.get("ph") in _FLOW_PHASES:
                event["id"] = flows.setdefault((rank, event["id"]), len(flows) + 1)
            elif event.get("ph") == "M" and event["name"] == "process_name":
                event["args"] = {"name": f"rank {rank}"}
            elif event.get("ph") == "M" and event["name"] == "process_sort_index":
                event["args"] = {"sort_index": event["pid"]}
            yield event


class Profile(Window):
    """Writes a `profile` of some steps.

    Args:
        step: The first of them, counted from 1.
        steps: How many.
        name: The file, inside the run's folder.

    Examples:
        >>> Trainer(model, optimizer, hooks=[Profile(step=10)], folder="run")
    """

    def __init__(self, step: int = 3, steps: int = 2, name: str = "profile.json") -> None:
        super().__init__(step, steps)
        self.name = name

    def attach(self, run: Run) -> None:
        self._file = run.path(self.name, self)

    def _around(self, run: Run) -> contextlib.AbstractContextManager[Any]:
        return profile(run.engine, self._file)

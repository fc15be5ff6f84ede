"""Writing a plan and committing it, now or on a thread."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable

from isotrain.checkpoint.agreement import on_main, together
from isotrain.checkpoint.capture import Plan
from isotrain.errors import IsotrainError
from isotrain.formats.native.folders import Draft
from isotrain.formats.native.manifest import DataFile, Manifest, Piece
from isotrain.formats.native.pieces import DataWriter
from isotrain.formats.staging import sync
from isotrain.runtime.group import Group

_log = logging.getLogger(__name__)

_THREAD = "isotrain-save"

_Written = tuple[Manifest, tuple[DataFile, list[tuple[str, Piece]]] | None]


def write(plan: Plan, draft: Draft, group: Group, afterwards: Callable[[], None]) -> None:
    """Each rank writes its pieces; then the main process commits, and calls `afterwards`."""
    doing = f"Saving {draft.destination}"

    def write_own() -> _Written:
        parts, plan.parts = plan.parts, []
        draft.folder.mkdir(parents=True, exist_ok=True)
        if not parts:
            return plan.manifest, None
        writer = DataWriter(draft.data_file(group.index), parts)
        writer.write(parts)
        sync(draft.data_file(group.index))
        return plan.manifest, writer.finish()

    def commit() -> None:
        manifest = written[0][0]
        for own, data in written:
            manifest.tensors |= own.tensors
            manifest.values |= own.values
            if data is not None:
                manifest.add(*data)
        draft.commit(manifest)
        afterwards()

    try:
        written = together(group, doing, write_own)
        on_main(group, doing, commit)
    except IsotrainError:
        # Every rank is here, so none is still writing. Any other error leaves that in doubt.
        together(group, doing, draft.abandon)
        raise


def finish_saves() -> None:
    """Wait for this process's background saves. An earlier Engine's may use the same folder."""
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


class Background:
    """At most one save on a thread. Its failure is raised by `wait`, or else fails the process."""

    def __init__(self) -> None:
        self._failure: Exception | None = None
        self._process = os.getpid()
        # Registered early, so that it runs after the handlers that close logs and trackers.
        atexit.register(self._fail_at_exit)

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._failure = error
                _log.error("A background save failed. %s", error)

        # Not a daemon: the interpreter waits for it before it exits.
        threading.Thread(target=run, name=_THREAD, daemon=False).start()

    def wait(self) -> None:
        finish_saves()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise IsotrainError(f"The last background save failed. {failure}") from failure

    def close(self) -> None:
        atexit.unregister(self._fail_at_exit)
        self.wait()

    def _fail_at_exit(self) -> None:
        if self._failure is not None and os.getpid() == self._process:
            print(f"The last background save failed. {self._failure}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # An exception in an exit handler would leave the status at 0.

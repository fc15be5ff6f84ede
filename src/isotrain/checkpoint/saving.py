"""Writing a plan and committing it, now or on a thread."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from isotrain.checkpoint.agreement import on_main, together
from isotrain.checkpoint.capture import Plan
from isotrain.checkpoint.claims import Claim
from isotrain.checkpoint.parts import is_finite
from isotrain.errors import IsotrainError, PeerError
from isotrain.formats.native.folders import Draft, tidy
from isotrain.formats.native.manifest import DataFile, Manifest, Piece
from isotrain.formats.native.pieces import DataWriter, Part
from isotrain.formats.remote import RemotePath
from isotrain.formats.stores import persistently
from isotrain.runtime.group import Group

_log = logging.getLogger(__name__)

_THREAD = "isotrain-save"

_Written = tuple[Manifest, tuple[DataFile, list[tuple[str, Piece]]] | None, bool]


def write(
    plan: Plan, draft: Draft, group: Group, claim: Claim, afterwards: Callable[[bool], None]
) -> None:
    """Each rank writes its pieces. Then the main process commits, and calls `afterwards`.

    That is told whether the weights are finite.
    """
    doing = f"Saving {draft.folder}"
    is_ours_to_tidy = group.index == 0

    @persistently
    def write_own(parts: list[Part]) -> _Written:
        draft.folder.mkdir(parents=True, exist_ok=True)
        if not parts:
            return plan.manifest, None, True
        writer, finite = DataWriter(draft.data_file(group.index), parts), True
        for name, offset, box in parts:
            box = box.cpu()
            finite = finite and (name not in plan.weights or is_finite(box))
            writer.write([(name, offset, box)])
        return plan.manifest, writer.finish(durably=True), finite

    def commit() -> None:
        nonlocal is_ours_to_tidy
        manifest = written[0][0]
        for own, data, _ in written:
            manifest.tensors |= own.tensors
            manifest.values |= own.values
            if data is not None:
                manifest.add(*data)
        assert manifest.training is not None
        manifest.training.finite = all(finite for *_, finite in written)
        claim.hold()
        encoded = draft.prepare(manifest)
        # A request that failed may yet reach the store, and must then find its data there.
        is_ours_to_tidy = not isinstance(draft.folder, RemotePath)
        draft.commit(encoded)
        tidy(draft.folder)
        afterwards(manifest.training.finite)

    try:
        written = together(group, doing, lambda: write_own(plan.take_parts()))
        on_main(group, doing, commit)
    except PeerError:
        raise
    except IsotrainError:
        # Every rank is here, so none is still writing. Any other error leaves that in doubt.
        if is_ours_to_tidy:
            with suppress(IsotrainError, OSError):
                claim.hold()
                tidy(draft.folder)
        group.barrier()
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

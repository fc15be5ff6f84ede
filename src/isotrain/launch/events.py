"""The event log from the fork server and the ranks to the agent: lines in one nameless file.

Appends are atomic and never block, and the file keeps them in the order that they happened.
"""

import fcntl
import json
import os
import tempfile
from typing import IO, Any


def record(descriptor: int, event: str, **facts: Any) -> None:
    """Add an event."""
    os.write(descriptor, json.dumps({"event": event, **facts}).encode() + b"\n")


class EventLog:
    """The agent's end."""

    def __init__(self) -> None:
        # In memory where Python can, since a full disk is among the failures to report.
        if hasattr(os, "memfd_create"):
            self._file: IO[bytes] = os.fdopen(os.memfd_create("isotrain-events"), "rb")
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._offset = 0

    def read(self) -> list[dict[str, Any]]:
        """The events since the last call."""
        length = os.fstat(self.descriptor).st_size - self._offset
        *lines, _ = os.pread(self.descriptor, length, self._offset).split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self._file.close()

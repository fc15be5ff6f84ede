"""The collective consistency check: ranks compare their next calls, so a mismatch is an error."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence

from isotrain.errors import IsotrainError
from isotrain.runtime.group import Group
from isotrain.runtime.lines import user_line

# Called with whether this rank asked for the service, and whether all did, with one code.
Service = Callable[[bool, bool], None]

_MEETING, _LEAVING = -1, -2
_PAYLOAD = 6


class RollCall:
    """Meetings, which all ranks attend, and services, which one rank may need from the others.

    A rank that waits at a meeting serves the others' requests. That is how ranks can take
    different branches through a model whose weights are spread over them all.
    """

    def __init__(self, data: Group, model: Group, numbers: Iterator[int]) -> None:
        self._data = data
        self._model = model
        # The Engines of a job share their groups, so they number their services together.
        self._numbers = numbers
        self._services: dict[int, Service] = {}

    def offer(self, service: Service) -> int:
        """Register a collective over the data ranks. All ranks offer in the same order."""
        self._services[number := next(self._numbers)] = service
        return number

    def request(self, service: int, code: int = 0) -> None:
        """Have the data ranks run an offered collective now."""
        self._round(self._data, [service, code] + [0] * _PAYLOAD)

    def serve_until_done(self) -> None:
        """Serve the other data ranks until each is here too, or at a meeting."""
        # Unwatched, since a rank that works on alone at the end of a script is not slow.
        group = dataclasses.replace(self._data, watchdog=None)
        while self._round(group, [_LEAVING] + [0] * (1 + _PAYLOAD)) is None:
            pass

    def meet(self, call: str, payload: Sequence[int] = ()) -> list[list[int]]:
        """Wait until every rank has reached `call`, and return each data rank's payload."""
        payloads = self.meet_data(call, payload)
        self.meet_model(call)
        return payloads

    def meet_data(self, call: str, payload: Sequence[int] = ()) -> list[list[int]]:
        """Like `meet`, among the ranks that hold the same part of the model."""
        if (watchdog := self._data.watchdog) is not None:
            # For the roll call at exit, which the watchdog takes.
            watchdog.calls += 1
            watchdog.latest_call = f"{call} at {user_line()}"
        if self._data.size == 1:
            return [list(payload)]
        message = [_MEETING, zlib.crc32(call.encode()), *payload] + [0] * (_PAYLOAD - len(payload))
        messages = None
        # A rank that is leaving misses the next round, and the watchdog says why.
        while messages is None or min(messages)[0] == _LEAVING:
            messages = self._round(self._data, message)
        self._check(self._data, call, [message[1] for message in messages])
        return [message[2 : 2 + len(payload)] for message in messages]

    def meet_model(self, call: str) -> None:
        """Like `meet`, among the ranks that work on the same rows."""
        if self._model.size > 1:
            messages = self._model.gather_numbers([zlib.crc32(call.encode())])
            self._check(self._model, call, [message[0] for message in messages])

    def _round(self, group: Group, message: list[int]) -> list[list[int]] | None:
        """Serve what the ranks ask for; if none asks, return their messages."""
        messages = group.gather_numbers(message)
        wanted = {message[0] for message in messages} - {_MEETING, _LEAVING}
        for service in sorted(wanted):
            if service not in self._services:
                raise IsotrainError(
                    f"At {user_line()}, another rank needs a sharded tensor of another Engine. "
                    "Read it on every rank."
                )
            self._services[service](service == message[0], messages.count(message) == group.size)
        return None if wanted else messages

    @staticmethod
    def _check(group: Group, call: str, codes: list[int]) -> None:
        if len(set(codes)) > 1:
            calls = group.gather_objects(f"{call} at {user_line()}")
            lines = "".join(f"\n  rank {r}: {c}" for r, c in zip(group.ranks, calls, strict=True))
            raise IsotrainError(
                f"The ranks made different calls:{lines}\nEvery rank must make every Engine call, "
                "and read every sharded tensor, in the same order."
            )

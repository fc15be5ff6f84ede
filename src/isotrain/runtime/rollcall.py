"""Ranks say what they are about to do before they do it, so that a mismatch is an error."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence

from isotrain.errors import IsotrainError
from isotrain.runtime.group import Group
from isotrain.runtime.lines import user_line

# Called with whether this rank asked for the service, and whether all did.
Service = Callable[[bool, bool], None]

_MEETING = -1
_PAYLOAD = 6


class RollCall:
    """Meetings, which all ranks attend, and services, which one rank may need from the others.

    A rank that waits at a meeting serves the others' requests. That is how ranks can take
    different branches through a model whose weights are spread over them all.
    """

    def __init__(self, data: Group, model: Group) -> None:
        self._data = data
        self._model = model
        self._services: list[Service] = []

    def offer(self, service: Service) -> int:
        """Register a collective over the data ranks. All ranks offer in the same order."""
        self._services.append(service)
        return len(self._services) - 1

    def request(self, service: int) -> None:
        """Have the data ranks run an offered collective now."""
        self._round([service] + [0] * (1 + _PAYLOAD))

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
        while (messages := self._round(message)) is None:
            pass
        self._check(self._data, call, [message[1] for message in messages])
        return [message[2 : 2 + len(payload)] for message in messages]

    def meet_model(self, call: str) -> None:
        """Like `meet`, among the ranks that work on the same rows."""
        if self._model.size > 1:
            messages = self._model.gather_numbers([zlib.crc32(call.encode())])
            self._check(self._model, call, [message[0] for message in messages])

    def _round(self, message: list[int]) -> list[list[int]] | None:
        """Serve what the ranks ask for; if none asks, return their messages."""
        messages = self._data.gather_numbers(message)
        wanted = {message[0] for message in messages}
        if wanted == {_MEETING}:
            return messages
        for service in sorted(wanted - {_MEETING}):
            self._services[service](service == message[0], len(wanted) == 1)
        return None

    @staticmethod
    def _check(group: Group, call: str, codes: list[int]) -> None:
        if len(set(codes)) > 1:
            calls = group.gather_objects(f"{call} at {user_line()}")
            lines = "".join(f"\n  rank {r}: {c}" for r, c in zip(group.ranks, calls, strict=True))
            raise IsotrainError(
                f"The ranks made different calls:{lines}\nEvery rank must make every Engine call, "
                "and read every sharded tensor, in the same order."
            )

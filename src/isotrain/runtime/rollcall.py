"""The collective consistency check: ranks compare their next calls, so a mismatch is an error.

Each comparison is one round, in which every data rank learns every other's message. A rank whose
call is the one that the `Forecast` expects posts its message and goes on. Only a rank that departs
from the forecast waits for that round, and learns from it what the others have started.
"""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from isotrain.errors import IsotrainError
from isotrain.runtime.exchange import Table
from isotrain.runtime.forecast import Forecast
from isotrain.runtime.group import Group
from isotrain.runtime.lines import user_line
from isotrain.runtime.phase import Phase
from isotrain.torch_internals import in_backward

# Called with whether this rank asked for the service, and whether all did, with one code.
Service = Callable[[bool, bool], None]

# A message is its kind or a service's number, a code, flags, and a payload.
_MEETING, _LEAVING, _POSTED_CHECK, _POSTED_SERIES = -1, -2, -3, -4
_TERMINATED, _LEFT_SERIES = 1, 2
_PAYLOAD = 7
# Steps in which no rank may do anything alone, before the others stop waiting for it.
STEADY_AFTER = 16
_OTHER = "another call"
# The name of a call at which several packages meet.
NEXT_BATCH = "the loader's next batch"


class Rounds:
    """What the Engines of a job have in common, since they share their groups."""

    def __init__(self) -> None:
        self.service_numbers = itertools.count()
        self._posted: deque[tuple[Future[Table], Callable[[Table], None]]] = deque()

    def post(self, group: Group, message: list[int], read: Callable[[Table], None]) -> None:
        latest = self._posted[-1][0] if self._posted else None
        self._posted.append((group.post_numbers(message, latest), read))

    def finish(self, group: Group) -> None:
        """Read the rounds that were posted. In a steady step they have long since ended."""
        while self._posted:
            future, read = self._posted.popleft()
            read(group.call(future.result))


class RollCall:
    """Meetings, which all ranks attend, and services, which one rank may need from the others.

    A rank that waits at a meeting serves the others' requests. That is how ranks can take
    different branches through a model whose weights are spread over them all.
    """

    def __init__(self, data: Group, model: Group, rounds: Rounds, phase: Phase) -> None:
        self._data, self._model, self._rounds, self._phase = data, model, rounds, phase
        self._services: dict[int, Service] = {}
        self._forecast = Forecast()
        # What is left of the series of services that this rank has posted.
        self._promised: deque[int] = deque()
        self._attached: list[tuple[Sequence[int], Callable[[Table], None]]] = []
        self._check_lines: dict[int, str] = {}
        self._call, self._steps = "", 0
        self._have_differed = self._waits_at_checks = self._has_series = False
        self._has_left_series = self._has_heard_of_sigterm = False
        # These two change only at the end of a step, so that all ranks act alike on them.
        self.is_steady = self.is_terminated = False

    def offer(self, service: Service) -> int:
        """Register a collective over the data ranks. All ranks offer in the same order."""
        self._services[number := next(self._rounds.service_numbers)] = service
        return number

    def request(self, service: int, code: int = 0) -> None:
        """Have the data ranks run an offered collective now."""
        while not (messages := self._round(self._data, service, code)):
            pass
        if _are_alike(messages):
            self._forecast.note_call(service)

    def request_in_series(self, service: int) -> bool:
        """Like `request`, for a collective that a rank can join with no use for its result.

        While the ranks repeat a series of these, they post one round for all of it. Returns False
        if other services have run instead, after which the caller may need a different one.
        """
        expected, self._has_series = self._forecast.expected, True
        if isinstance(expected, tuple) and expected[0] == service:
            self._rounds.post(self._data, self._message(_POSTED_SERIES), self._read_series)
            self._promised.extend(expected)
        if self._promised and self._promised[0] == service:
            self._forecast.note_service(self._promised.popleft())
            self._services[service](True, True)
            return True
        if (messages := self._round(self._data, service)) and _are_alike(messages):
            self._forecast.note_service(service)
        return bool(messages)

    def serve_until_done(self) -> None:
        """Serve the other data ranks until each is here too, or at a meeting."""
        # Unwatched, since a rank that works on alone at the end of a script is not slow.
        group = dataclasses.replace(self._data, watchdog=None)
        while not (messages := self._round(group, _LEAVING)) or max(messages)[0] >= 0:
            pass

    def meet(self, call: str, payload: Sequence[int] = ()) -> Table:
        """Wait until every rank has reached `call`, and return each data rank's payload."""
        payloads = self.meet_data(call, payload)
        self.meet_model(call)
        return payloads

    def meet_data(self, call: str, payload: Sequence[int] = (), is_check: bool = False) -> Table:
        """Like `meet`, among the ranks that hold the same part of the model."""
        self._announce(call)
        attached, self._attached = self._attached, []
        parts = [payload, *(part for part, _ in attached)]
        whole, code = [*itertools.chain(*parts)], _code(call)
        messages = [self._message(_MEETING, code, whole)]
        while self._data.size > 1:
            messages = self._round(self._data, _MEETING, code, whole)
            # A rank that is leaving misses the next round, and the watchdog says why.
            if {message[0] for message in messages} == {_MEETING}:
                self._compare(self._data, call, [message[1] for message in messages])
                self._forecast.note_call(code, is_check)
                break
        edges = itertools.pairwise(itertools.accumulate(map(len, parts), initial=3))
        own, *others = ([message[start:stop] for message in messages] for start, stop in edges)
        for (_, read), payloads in zip(attached, others, strict=True):
            read(payloads)
        return own

    def meet_model(self, call: str, payload: int = 0) -> list[int]:
        """Like `meet`, among the ranks that work on the same rows."""
        if self._model.size == 1:
            return [payload]
        codes, payloads = zip(*self._model.gather_numbers([_code(call), payload]), strict=True)
        self._compare(self._model, call, codes)
        return list(payloads)

    @contextmanager
    def attached(self, payload: Sequence[int], read: Callable[[Table], None]) -> Iterator[None]:
        """The first meeting inside also carries `payload`, and `read` gets each data rank's."""
        self._attached.append((payload, read))
        try:
            yield
        finally:
            self._attached.clear()

    def check(self, call: str, value: int = 0, problem: str = "") -> None:
        """A meeting between the backward pass and the update, which a steady step need not await.

        If the ranks differ in `value`, that is the `problem`: now, or at their next meeting.
        """
        self._check(call, not self._waits_at_checks, value, problem)
        self.meet_model(call)

    def check_data(self, call: str) -> None:
        """Like `check`, among the data ranks, and anywhere in a step."""
        may_be_needed = self._waits_at_checks or self._has_series
        self._check(call, in_backward() or not may_be_needed)

    def _check(self, call: str, may_post: bool, value: int = 0, problem: str = "") -> None:
        def compare(values: Iterable[int]) -> None:
            if any(other != value for other in values):
                raise IsotrainError(problem)

        def read(messages: Table) -> None:
            if any(message[0] not in (_POSTED_CHECK, _LEAVING) for message in messages):
                raise _posted_mismatch(self._data, messages, self._check_lines[code], _OTHER)
            compare(message[3] for message in messages if message[0] == _POSTED_CHECK)

        code = _code(call)
        if self.is_steady and may_post and self._forecast.expected == code:
            self._announce(call)
            self._forecast.note_call(code, is_check=True)
            self._rounds.post(self._data, self._message(_POSTED_CHECK, code, [value]), read)
        else:
            compare(other for (other,) in self.meet_data(call, [value], is_check=True))
            self._check_lines[code] = f"{call} at {user_line()}"

    def wait_at_checks(self) -> None:
        """From now on, one rank may need a service between the backward pass and the update."""
        self._waits_at_checks = True

    def forget(self) -> None:
        """The ranks are about to take different ways. Every rank calls it."""
        self._forecast = Forecast()

    def stay_unsteady(self) -> None:
        """A rank has done something alone, and may again. Every rank calls it."""
        self._have_differed = True

    def end_step(self) -> None:
        self._steps += 1
        self._forecast.end_step()
        is_trusted = self._steps >= STEADY_AFTER and not self._have_differed
        self.is_steady = is_trusted and self._data.size > 1
        self.is_terminated = self._has_heard_of_sigterm

    def _announce(self, call: str) -> None:
        self._call = call
        if (watchdog := self._data.watchdog) is not None:
            # For the roll call at exit, which the watchdog takes.
            watchdog.calls += 1
            watchdog.latest_call = f"{call} at {user_line()}"

    def _message(self, kind: int, code: int = 0, payload: Sequence[int] = ()) -> list[int]:
        flags = _TERMINATED * self._phase.is_terminated | _LEFT_SERIES * self._has_left_series
        return [kind, code, flags, *payload, *[0] * (_PAYLOAD - len(payload))]

    def _round(self, group: Group, kind: int, code: int = 0, payload: Sequence[int] = ()) -> Table:
        """Serve what the ranks ask for, and return their messages; none if it must be repeated."""
        if self._promised:
            self._has_left_series = True
            self._join_in(self._promised)
            return []
        self._rounds.finish(group)
        messages = group.gather_numbers(self._message(kind, code, payload))
        self._has_left_series = False
        kinds, flags = ({message[place] for message in messages} for place in (0, 2))
        self._has_heard_of_sigterm |= any(each & _TERMINATED for each in flags)
        expected = self._forecast.expected
        self._have_differed |= len(kinds) > 1
        if len(kinds) > 1 or any(each & _LEFT_SERIES for each in flags):
            self.forget()
        if _POSTED_CHECK in kinds and kind != _LEAVING:
            posted = next(message[1] for message in messages if message[0] == _POSTED_CHECK)
            own = f"{'reading sharded weights' if kind >= 0 else self._call} at {user_line()}"
            raise _posted_mismatch(group, messages, self._check_lines.get(posted, _OTHER), own)
        if _POSTED_SERIES in kinds:
            if not isinstance(expected, tuple):
                raise _of_another_engine()
            self._join_in(deque(expected))
            return []
        is_by_all = _are_alike(messages)
        for service in sorted(each for each in kinds if each >= 0):
            if service not in self._services:
                raise _of_another_engine()
            self._services[service](service == kind, is_by_all)
        return messages

    def _join_in(self, services: deque[int]) -> None:
        """The others are running these without waiting to hear from this rank."""
        while services:
            self._services[services.popleft()](False, True)

    def _read_series(self, messages: Table) -> None:
        if any(message[0] != _POSTED_SERIES for message in messages):
            self._have_differed, self._forecast = True, Forecast()

    @staticmethod
    def _compare(group: Group, call: str, codes: Sequence[int]) -> None:
        if len(set(codes)) > 1:
            raise _mismatch(group, group.gather_objects(f"{call} at {user_line()}"))


def _code(call: str) -> int:
    return zlib.crc32(call.encode())


def _are_alike(messages: Table) -> bool:
    return len({(message[0], message[1]) for message in messages}) == 1


def _mismatch(group: Group, calls: Sequence[str], advice: str = "") -> IsotrainError:
    lines = "".join(f"\n  rank {r}: {call}" for r, call in zip(group.ranks, calls, strict=True))
    return IsotrainError(
        f"The ranks made different calls:{lines}\nEvery rank must make every Engine call, and read "
        f"every sharded tensor, in the same order.{advice}"
    )


def _posted_mismatch(group: Group, messages: Table, posted: str, own: str) -> IsotrainError:
    """The ranks that posted have gone on, so cannot be asked for their lines."""
    by_call = {tuple(messages[group.index][:2]): own}
    calls = [
        posted if message[0] == _POSTED_CHECK else by_call.get(tuple(message[:2]), _OTHER)
        for message in messages
    ]
    advice = (
        " If some ranks run the model alone between the backward pass and the update, call "
        "engine.wait_for_everyone() on all ranks after that."
    )
    return _mismatch(group, calls, advice * (max(messages)[0] >= 0))


def _of_another_engine() -> IsotrainError:
    return IsotrainError(
        f"At {user_line()}, another rank needs a sharded tensor of another Engine. Read it on "
        "every rank."
    )

"""Predict the ranks' next collective call from the steps before. Every rank predicts the same."""

from __future__ import annotations

# The code of a check, or a series of services that follow one another with nothing in between.
Expected = int | tuple[int, ...]
_REMEMBERED = 1 << 12


class Forecast:
    """It is told only what all ranks have done alike, and expects what it has seen twice running.

    A place in a step is a hash of the calls that led to it.
    """

    def __init__(self) -> None:
        self._place = 0
        self._series: list[int] = []
        self._last: dict[int, Expected] = {}
        self._expected: dict[int, Expected] = {}

    @property
    def expected(self) -> Expected | None:
        """Nothing right after a series: there, a rank that has left it must be heard."""
        return None if self._series else self._expected.get(self._place)

    def note_service(self, service: int) -> None:
        if len(self._series) < _REMEMBERED:
            self._series.append(service)

    def note_call(self, code: int, is_check: bool = False) -> None:
        if self._series:
            self._learn(tuple(self._series))
            self._series.clear()
            self._place = hash((self._place,))
        if is_check:
            self._learn(code)
        self._place = hash((self._place, code))

    def end_step(self) -> None:
        self._place = 0

    def _learn(self, seen: Expected) -> None:
        if self._last.get(self._place) == seen:
            self._expected[self._place] = seen
        # A long evaluation passes through ever new places.
        if len(self._last) >= _REMEMBERED:
            self._last = {place: self._last[place] for place in self._expected}
        self._last[self._place] = seen

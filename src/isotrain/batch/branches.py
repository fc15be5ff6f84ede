"""How each `if` on this rank's rows has gone, since other ranks may have gone the other way."""

from __future__ import annotations

from types import CodeType

from isotrain.runtime.lines import Site, user_frame, user_site

_REMEMBERED = 256


class Branches:
    def __init__(self) -> None:
        self._outcomes: dict[Site, list[bool]] = {}
        self._latest: tuple[Site, CodeType] | None = None

    def note(self, taken: bool) -> None:
        site, frame = user_site(), user_frame()
        self._outcomes[site] = [*self._outcomes.get(site, [])[-_REMEMBERED:], taken]
        self._latest = frame and (site, frame.f_code)

    def take(self) -> dict[Site, list[bool]]:
        """The outcomes since the last call."""
        outcomes, self._outcomes, self._latest = self._outcomes, {}, None
        return outcomes

    def guard(self) -> Site | None:
        """The latest `if`, as long as its function is still running."""
        if self._latest is None:
            return None
        (site, code), frame = self._latest, user_frame()
        while frame is not None and frame.f_code is not code:
            frame = frame.f_back
        return frame and site

"""What isotrain raises and warns."""

import difflib
import warnings
from collections.abc import Iterable

from isotrain import observer


class IsotrainError(RuntimeError):
    """isotrain cannot go on exactly. The message gives the cause and the remedy.

    Examples:
        >>> issubclass(IsotrainError, RuntimeError)
        True
    """


class InputError(IsotrainError, ValueError):
    """A setting, an argument or a file is not valid.

    Examples:
        >>> Layout.parse("zero=4")
        Traceback (most recent call last):
        isotrain.errors.InputError: zero=4 is not valid: the stages are 0, 1, 2 and 3.
    """


class PeerError(IsotrainError):
    """This rank cannot go on because another has died, frozen or left."""


class IsotrainWarning(UserWarning):
    """The run may differ from one process. The message gives the cause and the remedy.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", IsotrainWarning)  # Stop rather than differ.
    """


class WarnOnce:
    """Warns about each topic the first time that it comes up."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            observer.current().on_warning(message)
            warnings.warn(message, IsotrainWarning, stacklevel=2)


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the nearest valid one, or to all."""
    choices = list(valid)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."

"""`accelerate.tracking`: an Accelerator's trackers, and the base class of a script's own."""

from collections.abc import Mapping
from typing import Any

from isotrain.accelerate.arguments import Location
from isotrain.accelerate.state import Function, PartialState
from isotrain.errors import InputError
from isotrain.tracking import LogWith, Tracker, Trackers
from isotrain.tracking.trackers import Options

__all__ = ["GeneralTracker", "on_main_process"]


class GeneralTracker(Tracker):
    """A Tracker under Accelerate's method names. An instance of this class records nothing."""

    tracker: Any = None

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        """Record the run's hyperparameters."""

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """Record values."""

    def start(self) -> None:
        """Called before anything is recorded."""

    def finish(self) -> None:
        """Write out what is pending."""

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self.store_init_configuration(settings)

    def close(self) -> None:
        self.finish()


def on_main_process(method: Function) -> Function:
    """Leaves a method as it is: an Accelerator calls trackers on the main process only."""
    return method


class Tracking:
    """The members of an Accelerator that log. `trackers` is empty off the main process."""

    trackers: list[Tracker]

    def __init__(self, log_with: LogWith, directory: Location | None) -> None:
        self._trackers = Trackers(log_with, directory, PartialState().is_main_process)
        self.trackers = []

    def init_trackers(
        self,
        project_name: str | None,
        config: Mapping[str, Any] | None = None,
        init_kwargs: Options | None = None,
    ) -> None:
        if not self.trackers:
            self.trackers = self._trackers.open(project_name, init_kwargs)
            for tracker in self.trackers:
                if isinstance(tracker, GeneralTracker):
                    with self._trackers.guard(tracker.name, "start"):
                        tracker.start()
        if config is not None:
            self._trackers.log_settings(config)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """A tracker, or with `unwrap`, its library's own object."""
        for tracker in self.trackers:
            if tracker.name == name:
                return getattr(tracker, "tracker", tracker) if unwrap else tracker
        if not self.trackers or name in self._trackers.choices:  # It may have failed to start.
            return GeneralTracker()
        raise InputError(f"There is no tracker {name!r}. Add it to log_with.")

    def log(
        self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Options | None = None
    ) -> None:
        self.init_trackers(None)
        self._trackers.log(values, step, log_kwargs)

    def end_training(self) -> None:
        self._trackers.close()
        self.trackers = []

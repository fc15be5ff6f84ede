"""Where a run's metrics and messages go."""

from isotrain.tracking.base import Tracker
from isotrain.tracking.logger import get_logger
from isotrain.tracking.trackers import LogWith, Trackers

__all__ = ["LogWith", "Tracker", "Trackers", "get_logger"]

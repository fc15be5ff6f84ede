"""`accelerate.logging`."""

from isotrain.tracking import get_logger

__all__ = ["get_logger"]

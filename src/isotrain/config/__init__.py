"""Validated settings, from isotrain's own config files and from other frameworks'."""

from isotrain.config.files import load
from isotrain.config.precision import Precision
from isotrain.config.settings import Config, Launch, Loop

__all__ = ["Config", "Launch", "Loop", "Precision", "load"]

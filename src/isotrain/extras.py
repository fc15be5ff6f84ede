"""Packages that only some features need."""

import sys
from importlib import import_module
from typing import Any

from isotrain.errors import InputError

zstd: Any = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def require(module: str, extra: str, purpose: str) -> Any:
    """An optional package, or an error that says how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs a package: pip install 'isotrain[{extra}]'") from None

"""isotrain's own format, as docs/checkpoints.md specifies it."""

from isotrain.formats.native.folders import is_native
from isotrain.formats.native.reader import NativeReader
from isotrain.formats.native.writer import NativeWriter

__all__ = ["NativeReader", "NativeWriter", "is_native"]

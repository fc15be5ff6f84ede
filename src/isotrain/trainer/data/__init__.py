"""Data sets that recipes make from files."""

from isotrain.trainer.data.chat import Chat
from isotrain.trainer.data.images import ImageFolder, digits
from isotrain.trainer.data.table import Table
from isotrain.trainer.data.text import Text, python_docs

__all__ = ["Chat", "ImageFolder", "Table", "Text", "digits", "python_docs"]

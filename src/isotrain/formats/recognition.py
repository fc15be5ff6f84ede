"""Which format a path holds."""

import os
from pathlib import Path

from isotrain.formats import hub, huggingface
from isotrain.formats.base import CheckpointError, Reader


def open_checkpoint(path: str | os.PathLike[str]) -> Reader:
    """Opens a folder, a single file, or a Hub name such as `owner/model[@revision]`."""
    location = Path(path).expanduser()
    if not location.exists():
        if not hub.is_hub_name(os.fspath(path)):
            raise CheckpointError(location, "does not exist.")
        location = hub.download(os.fspath(path))
    if location.is_file():
        return huggingface.HuggingFaceReader(location)
    if weights := huggingface.find_weights(location):
        return huggingface.HuggingFaceReader(weights)
    raise CheckpointError(location, "holds no checkpoint of a known format.")

"""A run's model under the names of its library's own files, from what the manifest records."""

from typing import Any

from isotrain.formats import reshaping
from isotrain.formats.base import CheckpointError, Export, Reader
from isotrain.formats.tree import Lazy, Tree, lazy_tensors


def export_of(reader: Reader, model: int = 0) -> Export | None:
    training = reader.contents.training
    return training.exports.get(model) if training else None


def published(reader: Reader, model: int = 0) -> Tree | None:
    """The tensors and files that `save_model` would have written, where those can be told."""
    export = export_of(reader, model)
    if export is None or export.tensors is None:
        return None
    weights = lazy_tensors(reader.weights(model))
    try:
        leaves = {name: _made(making, weights) for name, making in export.tensors.items()}
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(reader.path, f"has a bad entry in its exports: {error}") from None
    files = {name: text.encode() for name, text in export.files.items()}
    # The checkpoint's own side files are its first model's, and a user may have edited them.
    return Tree(leaves, files={**files, **(reader.contents.files if model == 0 else {})})


def _made(making: Any, weights: dict[str, Lazy]) -> Lazy:
    match making:
        case str(name):
            return weights[name]
        case ["reshape", source, list(shape)] if all(type(size) is int for size in shape):
            return reshaping.reshape(_made(source, weights), shape)
        case ["transpose", source, list(axes)]:
            return reshaping.transpose(_made(source, weights), axes)
        case ["narrow", source, int(axis), int(start), int(length)]:
            whole = _made(source, weights)
            rest = whole.info.shape[axis] - start - length
            return reshaping.split(whole, axis, [start, length, rest])[1]
        case ["join", list(sources), int(axis)]:
            return reshaping.join([_made(source, weights) for source in sources], axis)
    raise ValueError(str(making)[:200])

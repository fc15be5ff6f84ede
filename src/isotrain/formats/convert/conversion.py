"""One conversion, from its checks to its report."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from isotrain.errors import InputError, IsotrainError
from isotrain.formats.base import Contents, Progress, Writer
from isotrain.formats.convert import arranging
from isotrain.formats.convert.options import Options
from isotrain.formats.dcp import DcpWriter
from isotrain.formats.files import files_under, locate
from isotrain.formats.huggingface import MAX_SHARD_BYTES, HuggingFaceWriter
from isotrain.formats.mlc.cache import TensorCacheWriter
from isotrain.formats.mlc.export import Export
from isotrain.formats.mlc.quantization import SCHEMES
from isotrain.formats.native import NativeWriter
from isotrain.formats.orbax.writer import OrbaxWriter
from isotrain.formats.raw import release_freed
from isotrain.formats.recognition import open_checkpoint
from isotrain.formats.remote import RemotePath
from isotrain.formats.rules.schema import load_rules
from isotrain.formats.staging import is_occupied, staged_folder
from isotrain.formats.tree import Lazy

_MIN_BUFFER_BYTES = 2**26


@dataclass
class Report:
    source_format: str
    tensors: int
    source_bytes: int
    """The size of the tensors that were read, in their own dtypes."""
    written_bytes: int
    quantization: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    options: Options,
    progress: Progress = lambda done, total: None,
) -> Report:
    destination = locate(destination)
    try:
        _refuse_loss(destination, [locate(source), *options.inputs], options.force)
        rules = [rule for name in options.rules for rule in load_rules(name)]
        reader = open_checkpoint(source)
        # A root or a Hub name stands for a folder that is only now known.
        _refuse_loss(destination, [reader.path], options.force)
        notes = list(reader.notes)
        tree = arranging.choose(reader, options, notes)
        source_bytes = sum(lazy.info.nbytes for lazy in tree.tensors.values())
        tree = arranging.arrange(tree, reader, rules, options, notes)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    export = None
    if options.quantize:
        export = Export(tree, SCHEMES[options.quantize], options.encoding or "raw", notes)
        tree = export.tree

    contents = tree.contents()
    if not contents.tensors:
        raise InputError("The rules drop every tensor.")
    total = sum(info.nbytes for info in contents.tensors.values())
    sizes = {"ParamBytes": float(total)}
    if export:
        sizes["BitsPerParam"] = 8 * total / export.parameter_count
    try:
        with staged_folder(destination, replace=options.force) as (folder, kept):
            store = destination if isinstance(destination, RemotePath) else None
            writer = _writer(folder, store, contents, options, sizes)
            tensors = tree.tensors
            _pump({name: tensors[name] for name in writer.order}, writer, progress)
            kept += writer.sent
        written = sum(file.stat().st_size for file in files_under(destination))
    except OSError as error:
        raise IsotrainError(f"{destination} was not written: {error}") from None
    report = Report(reader.format, len(contents.tensors), source_bytes, written, notes=notes)
    if export:
        report.quantization = {
            "scheme": options.quantize,
            "bits_per_parameter": sizes["BitsPerParam"],
            **export.errors.summary(),
        }
    return report


def _refuse_loss(destination: Path, inputs: list[str | Path], force: bool) -> None:
    precious = [("source", locate(given)) for given in inputs]
    for what, path in [*precious, ("current folder", Path()), ("home folder", Path.home())]:
        if path.exists() and path.resolve().is_relative_to(destination.resolve()):
            raise InputError(f"{destination} holds the {what}. Choose a new folder.")
    if destination.is_mount():
        raise InputError(f"{destination} is a mount point. Choose a new folder inside it.")
    if is_occupied(destination) and not force:
        raise InputError(f"{destination} already exists. Choose another name, or use --force.")


def _writer(
    folder: Path, store: Path | None, contents: Contents, options: Options, sizes: dict[str, float]
) -> Writer:
    if options.to == "hf":
        return HuggingFaceWriter(
            folder, contents, options.max_shard_bytes or MAX_SHARD_BYTES, store
        )
    if options.to == "isotrain":
        return NativeWriter(folder, contents, store)
    if options.to == "mlc":
        return TensorCacheWriter(folder, contents, options.encoding or "raw", sizes)
    return (OrbaxWriter if options.to == "orbax" else DcpWriter)(folder, contents)


def _pump(tensors: dict[str, Lazy], writer: Writer, progress: Progress) -> None:
    """Reads a tensor while writing the one before, if the two are no larger than the largest."""
    sizes = [lazy.info.nbytes for lazy in tensors.values()]
    lazies, total, done = list(tensors.values()), sum(sizes), 0
    budget = max(*sizes, _MIN_BUFFER_BYTES)
    with ThreadPoolExecutor(1) as reading:
        ahead: Future[torch.Tensor] | None = None
        for number, name in enumerate(tensors):
            progress(done, total)
            tensor, ahead = ahead.result() if ahead else lazies[number].read(), None
            if number + 1 < len(lazies) and sizes[number] + sizes[number + 1] <= budget:
                ahead = reading.submit(lazies[number + 1].read)
            writer.write(name, tensor)
            del tensor
            release_freed(sizes[number])
            done += sizes[number]
    writer.finish()
    progress(total, total)

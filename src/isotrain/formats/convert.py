"""Any format to any other, a tensor at a time."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from isotrain.errors import InputError, IsotrainError, suggest
from isotrain.formats import hub, reshaping
from isotrain.formats.base import Contents, Reader, Writer, dtype_name
from isotrain.formats.dcp import DcpWriter
from isotrain.formats.huggingface import MAX_SHARD_BYTES, HuggingFaceWriter
from isotrain.formats.mlc.cache import ENCODINGS, TensorCacheWriter
from isotrain.formats.mlc.export import Export
from isotrain.formats.mlc.quantization import SCHEMES
from isotrain.formats.native import NativeWriter
from isotrain.formats.orbax import optax
from isotrain.formats.orbax.writer import OrbaxWriter, is_storable
from isotrain.formats.recognition import open_checkpoint
from isotrain.formats.rules.apply import apply_to_training, apply_to_tree
from isotrain.formats.rules.schema import Rule, load_rules
from isotrain.formats.side_files import find_side_files, json_bytes, side_json
from isotrain.formats.staging import is_occupied, staged_folder
from isotrain.formats.training import TrainingState, aliases, stored_names
from isotrain.formats.tree import Lazy, Tree

TARGETS = ("isotrain", "hf", "orbax", "mlc", "dcp")
CAST_DTYPES = {
    name: dtype
    for dtype, short in (
        (torch.float64, "fp64"),
        (torch.float32, "fp32"),
        (torch.float16, "fp16"),
        (torch.bfloat16, "bf16"),
    )
    for name in (dtype_name(dtype), short)
}

_MIN_BUFFER_BYTES = 2**26

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


@dataclass(frozen=True)
class Options:
    """The options of `isotrain ckpt convert`, which docs/formats.md describes."""

    to: str
    select: Sequence[str] = ()
    dtype: str | None = None
    rules: Sequence[str] = ()
    weights_only: bool = False
    model: int | None = None
    param_order: Path | None = None
    config_from: str | None = None
    like: Path | None = None
    quantize: str | None = None
    encoding: str | None = None
    max_shard_bytes: int | None = None
    force: bool = False

    def __post_init__(self) -> None:
        for flag, value, valid in (
            ("--to", self.to, TARGETS),
            ("--dtype", self.dtype, CAST_DTYPES),
            ("--quantize", self.quantize, SCHEMES),
            ("--encoding", self.encoding, ENCODINGS),
        ):
            if value is not None and value not in valid:
                raise InputError(f"{flag} {value} is not known. {suggest(value, valid)}")
        for flag, given, target in (
            ("--quantize", self.quantize, "mlc"),
            ("--encoding", self.encoding, "mlc"),
            ("--like", self.like, "orbax"),
            ("--max-shard-size", self.max_shard_bytes, "hf"),
        ):
            if given is not None and self.to != target:
                raise InputError(f"{flag} goes only with --to {target}.")
        if self.quantize and self.dtype:
            raise InputError(f"--quantize {self.quantize} sets the dtype, so leave out --dtype.")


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
    destination: Path,
    options: Options,
    progress: Progress = lambda done, total: None,
) -> Report:
    destination = destination.expanduser()
    _refuse_loss(Path(source).expanduser(), destination, options.force)
    rules = [rule for name in options.rules for rule in load_rules(name)]
    reader = open_checkpoint(source)
    notes = list(reader.notes)
    tree = _choose(reader, options, notes)
    source_bytes = sum(lazy.info.nbytes for lazy in tree.tensors.values())
    if options.config_from:
        tree.files = tree.files | _side_files_of(options.config_from)
    if options.dtype:
        _cast(tree, CAST_DTYPES[options.dtype])
    tree = _arrange(tree, reader, rules, options, notes)
    tree = _without_unstorable_values(tree, options.to, notes)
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
        with staged_folder(destination, replace=options.force, durable=False) as folder:
            writer = _writer(folder, contents, options, sizes)
            _pump(tree.tensors, writer, progress)
            written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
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
            done += sizes[number]
    writer.finish()
    progress(total, total)


def _refuse_loss(source: Path, destination: Path, force: bool) -> None:
    precious = {"source": source, "current folder": Path(), "home folder": Path.home()}
    for what, path in precious.items():
        if path.exists() and path.resolve().is_relative_to(destination.resolve()):
            raise InputError(f"{destination} holds the {what}. Choose a new folder.")
    if destination.is_mount():
        raise InputError(f"{destination} is a mount point. Choose a new folder inside it.")
    if is_occupied(destination) and not force:
        raise InputError(f"{destination} already exists. Choose another name, or use --force.")


def _choose(reader: Reader, options: Options, notes: list[str]) -> Tree:
    """The part of the source that is to be converted."""
    model = reader.weights(options.model or 0)
    implied = options.to in ("hf", "mlc") and reader.format in ("isotrain", "accelerate")
    if options.weights_only or options.model is not None or options.quantize or implied:
        training = reader.contents.training
        if training is None and options.model:
            raise InputError(f"{reader.path} is not a training checkpoint with several models.")
        if training and len(training.models) > 1 and options.model is None:
            notes.append(f"This is the first of {len(training.models)} models. See --model.")
        tree = Tree.of(model)
        if options.to == "hf":  # Hugging Face stores a tied weight once.
            tied = aliases(training, options.model or 0)
            tree = tree.only([name for name in tree.leaves if name not in tied])
    else:
        tree = Tree.of(reader)
    if not tree.tensors:
        raise InputError(f"{reader.path} holds no tensors.")
    if not options.select:
        return tree
    chosen = set()
    for pattern in options.select:
        found = {n for n in tree.leaves if _is_selected(n, pattern)}
        if not found:
            raise InputError(
                f"--select {pattern!r} matches nothing. "
                f"The names are like {', '.join(list(tree.tensors)[:3])}."
            )
        chosen |= found
    selected = tree.only([name for name in tree.leaves if name in chosen])
    if tree.training and stored_names(tree.training) <= chosen:
        selected.training = tree.training
    return selected


def _is_selected(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _side_files_of(model: str) -> dict[str, Path | bytes]:
    path = Path(model).expanduser()
    if path.is_file():
        return {"config.json": path}
    if not path.exists() and hub.is_hub_name(model):
        path = hub.download_side_files(model)
    if not (files := find_side_files(path)):
        raise InputError(f"--config-from {model} has no config or tokenizer files.")
    return files


def _cast(tree: Tree, dtype: torch.dtype) -> None:
    optimizers = tree.training.optimizers if tree.training else []
    counts = {slots.get("step") for optimizer in optimizers for slots in optimizer.state.values()}
    for name, lazy in tree.tensors.items():
        # bfloat16 cannot count past 256.
        if name not in counts and not (lazy.info.numel == 1 and name.split(".")[-1] == "step"):
            tree.leaves[name] = reshaping.cast(lazy, dtype, name)
    config = side_json(tree.files, "config.json")
    if stated := config.keys() & {"dtype", "torch_dtype"}:
        config |= dict.fromkeys(stated, dtype_name(dtype))
        tree.files = tree.files | {"config.json": json_bytes(config)}


def torch_state(tree: Tree) -> TrainingState | None:
    """A training checkpoint of any format, as torch would hold it."""
    if tree.training is None:
        return None
    state = TrainingState.of(tree, tree.training)
    optax.to_torch(tree, state)
    return state


def _arrange(
    tree: Tree, reader: Reader, rules: list[Rule], options: Options, notes: list[str]
) -> Tree:
    """Applies the rules, and lays training state out as the destination's users expect it."""
    state = None if options.to in ("hf", "mlc") else torch_state(tree)
    if state is None:
        for flag, given in (("--param-order", options.param_order), ("--like", options.like)):
            if given:
                raise InputError(f"{flag} does not apply: no optimizer state is being converted.")
        return apply_to_tree(rules, tree) if rules else tree
    if options.to == "orbax" and state.optimizers:
        for name in aliases(tree.training) - state.optimizers[0].state.keys():
            del state.models[0][name]  # It would go stale as optax trains the first name.
    if options.param_order:
        state.name_parameters(_read_names(options.param_order))
    if rules:
        apply_to_training(rules, state)
    is_unchanged = not (rules or options.param_order or options.like)
    if is_unchanged and (reader.format == options.to or not state.optimizers):
        return tree
    if options.to == "orbax":
        if (obstacle := optax.obstacle(state)) is None:
            return _for_optax(state, reader.path, options.like, notes)
        if options.like:
            raise InputError(f"{reader.path} cannot be laid out for optax: {obstacle}.")
        if state.optimizers:
            notes.append(f"The tree has torch's layout, not optax's, because {obstacle}.")
    elif any(not optimizer.param_groups for optimizer in state.optimizers):
        notes.append("The source stores no learning rate or betas. Set them in your optimizer.")
    return state.to_tree()


def _for_optax(state: TrainingState, source: Path, like: Path | None, notes: list[str]) -> Tree:
    if like is None:
        return optax.to_optax(state, optax.own_layout(state, source), Tree(), notes)
    template = Tree.of(open_checkpoint(like))
    if (layout := optax.find_layout(template)) is None:
        raise InputError(f"--like {like} is not an Orbax checkpoint with one Adam state.")
    tree = optax.to_optax(state, layout, template, notes)
    ours, theirs = ({n: t.info.shape for n, t in x.tensors.items()} for x in (tree, template))
    if differing := sorted({name for name, _ in ours.items() ^ theirs.items()}):
        name = differing[0]
        raise InputError(
            f"{len(differing)} tensor(s) differ from --like {like}: {name!r} is "
            f"{ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} there. See --rules."
        )
    return tree


def _read_names(file: Path) -> list[str]:
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--param-order {file} cannot be read: {error}.") from None
    return [name for line in text.splitlines() if (name := line.strip())]


def _without_unstorable_values(tree: Tree, target: str, notes: list[str]) -> Tree:
    values = tree.contents().values
    if target in ("hf", "mlc"):
        lost = list(values)
    else:
        lost = [name for name in values if target == "orbax" and not is_storable(values[name])]
    for name in lost:
        del tree.leaves[name]
    if lost := [name for name in lost if values[name] not in (None, {}, [], ())]:
        listed = ", ".join(lost[:5]) + (f" and {len(lost) - 5} more" if len(lost) > 5 else "")
        notes.append(f"Left out, being values that {target} cannot hold: {listed}.")
    return tree


def _writer(folder: Path, contents: Contents, options: Options, sizes: dict[str, float]) -> Writer:
    if options.to == "hf":
        return HuggingFaceWriter(folder, contents, options.max_shard_bytes or MAX_SHARD_BYTES)
    if options.to == "mlc":
        return TensorCacheWriter(folder, contents, options.encoding or "raw", sizes)
    writers: dict[str, Callable[[Path, Contents], Writer]] = {
        "isotrain": NativeWriter,
        "orbax": OrbaxWriter,
        "dcp": DcpWriter,
    }
    return writers[options.to](folder, contents)

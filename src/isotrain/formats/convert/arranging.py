"""What a conversion writes, worked out before any tensor is read."""

from fnmatch import fnmatchcase
from pathlib import Path

import torch

from isotrain.errors import InputError
from isotrain.formats import hub, reshaping
from isotrain.formats.base import Reader, dtype_name
from isotrain.formats.convert.options import CAST_DTYPES, Options
from isotrain.formats.files import locate
from isotrain.formats.huggingface import is_adapter
from isotrain.formats.orbax import optax
from isotrain.formats.orbax.writer import is_storable
from isotrain.formats.published import export_of, published
from isotrain.formats.recognition import open_checkpoint
from isotrain.formats.rules.apply import apply_to_training, apply_to_tree
from isotrain.formats.rules.schema import Rule
from isotrain.formats.side_files import find_side_files, json_bytes, side_json
from isotrain.formats.training import TrainingState, aliases, stored_names
from isotrain.formats.tree import Tree
from isotrain.text import encoding_of

_BY_CODE = "Build the model, and call engine.load_weights and engine.save_model."


def choose(reader: Reader, options: Options, notes: list[str]) -> Tree:
    """The part of the source that is to be converted."""
    model = reader.weights(options.model or 0)
    implied = options.to in ("hf", "mlc") and reader.format in ("isotrain", "accelerate")
    if options.weights_only or options.model is not None or options.quantize or implied:
        training = reader.contents.training
        if training is None and options.model:
            raise InputError(f"{reader.path} is not a training checkpoint with several models.")
        if training and len(training.models) > 1 and options.model is None:
            notes.append(f"This is the first of {len(training.models)} models. See --model.")
        if options.to == "hf" and (exported := _as_published(reader, options, notes)):
            return exported
        tree = Tree.of(model)
        # transformers ties weights again by itself. Other modules need all their names.
        if options.to == "hf" and ("config.json" in tree.files or options.config_from):
            tied = aliases(training, options.model or 0)
            tree = tree.only([name for name in tree.leaves if name not in tied])
    else:
        tree = Tree.of(reader)
        if options.to in ("hf", "mlc") and tree.training and not options.select:
            notes.append("This is all of a training checkpoint. For its model, use --weights-only.")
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


def _as_published(reader: Reader, options: Options, notes: list[str]) -> Tree | None:
    """What `save_model` would write, unless the options work on the model's own names."""
    number = options.model or 0
    if (export := export_of(reader, number)) is None:
        return None
    if options.rules or options.select:
        if export.tensors is None or any(name != of for name, of in export.tensors.items()):
            notes.append(
                "--select and --rules work on the model's state_dict, and its library's files "
                "name or arrange those tensors otherwise. For from_pretrained, leave them out."
            )
        return None
    if export.tensors is None:
        raise InputError(
            f"What the model in {reader.path} publishes is computed by its own code. {_BY_CODE}"
        )
    return published(reader, number)


def _fit_for_loading(tree: Tree, reader: Reader, options: Options, notes: list[str]) -> None:
    """With `config.json` in a folder, `from_pretrained` takes the weights for a whole model's."""
    if is_adapter(tree.contents()):
        if options.max_shard_bytes:
            raise InputError("An adapter is always one file, so leave out --max-shard-size.")
        tree.files = {name: file for name, file in tree.files.items() if name != "config.json"}
        notes.append("This is an adapter, which is loaded on top of its base model.")
    elif any(".base_layer." in name or ".lora_A." in name for name in tree.tensors):
        problem = f"{reader.path} has peft's layers, but does not record their adapter's config."
        if "config.json" in tree.files:
            raise InputError(f"{problem} from_pretrained would leave them random. {_BY_CODE}")
        notes.append(f"{problem} Only load_state_dict can take them. {_BY_CODE}")


def arrange(
    tree: Tree, reader: Reader, rules: list[Rule], options: Options, notes: list[str]
) -> Tree:
    """`tree`, which was chosen from `reader`, as the destination is to hold it."""
    if options.config_from:
        tree.files = tree.files | _side_files_of(options.config_from)
    if options.dtype:
        _cast(tree, CAST_DTYPES[options.dtype])
    tree = _lay_out(tree, reader, rules, options, notes)
    if options.to == "hf":
        _fit_for_loading(tree, reader, options, notes)
    return _without_unstorable_values(tree, options.to, notes)


def _is_selected(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _side_files_of(model: str) -> dict[str, Path | bytes]:
    path = locate(model)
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


def _lay_out(
    tree: Tree, reader: Reader, rules: list[Rule], options: Options, notes: list[str]
) -> Tree:
    """Applies the rules, and lays training state out as the destination's users expect it."""
    state = None if options.to in ("hf", "mlc") else optax.torch_state(tree)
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
    # An Engine's checkpoint has names but no tree, so there another format needs one made.
    if is_unchanged and (reader.format == options.to or (tree.paths and not state.optimizers)):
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


def _for_optax(
    state: TrainingState, source: Path, like: str | Path | None, notes: list[str]
) -> Tree:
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
        text = data.decode(encoding_of(data))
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

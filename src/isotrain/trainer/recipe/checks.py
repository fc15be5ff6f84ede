"""What can be found wrong with a recipe before any process starts."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset, TensorDataset

from isotrain import config, environment, hooks, models
from isotrain.errors import InputError, suggest
from isotrain.formats.native import folders
from isotrain.layout import Layout
from isotrain.torch_internals import tree_map_only
from isotrain.trainer.data import Chat, Text
from isotrain.trainer.objective import Objective, is_causal
from isotrain.trainer.recipe.assembly import Assembly, assemble
from isotrain.trainer.recipe.pretrained import pretrained
from isotrain.trainer.recipe.schema import Recipe, read_recipe
from isotrain.units import size_text

RESOLVED = "recipe.yaml"

# A checkpoint would override a change to these, or does not fit it.
_FIXED_BY_CHECKPOINTS = (
    *("seed", "model", "data", "held_out", "batch_size", "shuffle", "loss"),
    *("optimizer", "decay_vectors", "schedule"),
)
_NEEDS_DATA = re.compile("meta|data-dependent", re.IGNORECASE)


def checked(recipe: Recipe) -> Recipe:
    """Build it all, with a model that has no data, and pass it a batch. Returns it resolved."""
    parts = assemble(_placed(recipe), "meta", by_shard=True)
    _check_size(parts)
    _check_text(parts)
    _check_batch(parts)
    _check_hooks(parts)
    _check_folder(parts.recipe)
    return parts.recipe


def _placed(recipe: Recipe) -> Recipe:
    """With what the recipe leaves out taken from the launcher and the config, as an Engine does."""
    settings, launched = config.load(), environment.membership().size
    layout = Layout.parse(recipe.layout or environment.setting("layout") or settings.layout or "")
    precision = recipe.precision or environment.setting("precision") or settings.precision
    processes = launched if launched > 1 else recipe.processes
    if recipe.processes not in (None, processes):
        raise InputError(
            f"The recipe asks for {recipe.processes} processes, but the job has {launched}."
        )
    processes = processes or (None if layout.dp else settings.launch.processes) or layout.processes
    layout.resolve(processes)
    return dataclasses.replace(
        recipe,
        processes=processes,
        layout=layout if str(layout) else None,
        precision=config.Precision.parse(precision) if precision else None,
    )


def _check_size(parts: Assembly) -> None:
    """Most models are built whole on each rank, before it takes its part."""
    model = parts.recipe.model
    is_quantized = model.factory is pretrained and model.arguments.get("quantize")
    if is_quantized or (parts.weights and parts.recipe.processes != 1):
        return
    size = sum(parameter.nbytes for parameter in parts.model.parameters())
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise parts.recipe.model.node.error(
            f"its weights take {size_text(size)}, and this machine has {size_text(memory)}. Make "
            "it smaller, or write a script that builds it on the meta device."
        )


def _check_text(parts: Assembly) -> None:
    if not isinstance(text := parts.dataset, Text | Chat):
        return
    node, model = parts.recipe.model.node, parts.model
    if (known := _vocabulary(model)) is not None and known < text.vocab_size:
        raise node.error(
            f"its vocabulary has {known} tokens, but the data's tokenizer has "
            f"{text.vocab_size}. Give `vocab_size: {text.vocab_size}`, or another tokenizer."
        )
    if isinstance(text, Chat) and not is_causal(model):
        if isinstance(model, models.BERT) or hasattr(model, "can_generate"):
            raise node.error("chats need a model that predicts the next token.")
    elif isinstance(text, Chat) and text.pack and not hasattr(model, "can_generate"):
        raise node.error("it takes no position_ids. Give the data `pack: false`.")
    if is_causal(model) and text.objective != "next":
        raise node.error("it predicts the next token, so give the data `objective: next`.")
    if (
        parts.loss is None
        and text.objective == "next"
        and type(model).__name__.endswith(("BERT", "MaskedLM"))
    ):
        raise node.error("it sees each token's label, so give the data `objective: masked`.")


def _vocabulary(model: nn.Module) -> int | None:
    """Known families embed tokens first. In another model, that table may be for positions."""
    sizes = [table.num_embeddings for table in model.modules() if isinstance(table, nn.Embedding)]
    is_known = type(model).__module__.startswith(("isotrain.", "transformers."))
    return max(sizes[:1] if is_known else sizes, default=None)


def _check_batch(parts: Assembly) -> None:
    node, rows = parts.recipe.model.node, parts.loader.dataset
    if (row := next(iter(rows), None) if isinstance(rows, IterableDataset) else rows[0]) is None:
        raise parts.recipe.data.node.error("the data set is empty.")
    try:
        batch = tree_map_only(Tensor, lambda t: t.to("meta"), parts.loader.collate_fn([row, row]))
        outcome = Objective(parts.loss, parts.shift_labels)(parts.model, batch)
    except (RuntimeError, NotImplementedError, TypeError, ValueError, IndexError) as error:
        if _NEEDS_DATA.search(str(error)) or isinstance(error, NotImplementedError):
            return  # The model looks at values, so only the real run can tell.
        advice = "" if parts.loss or not isinstance(error, TypeError) else " Does it need a `loss`?"
        raise node.error(f"it cannot take a batch of the data: {error}{advice}") from error
    if outcome.loss is None or outcome.loss.ndim:
        raise node.error("its output gives no single loss. Give the recipe a `loss`.")
    classes = _class_count(parts.dataset)
    if isinstance(outcome.logits, Tensor) and 1 < outcome.logits.shape[-1] < classes:
        raise node.error(f"it has {outcome.logits.shape[-1]} outputs, for {classes} classes.")


def _class_count(dataset: Any) -> int:
    if isinstance(dataset, TensorDataset) and dataset.tensors[-1].dtype == torch.int64:
        return int(dataset.tensors[-1].max()) + 1
    return len(getattr(dataset, "classes", ()))


def _check_hooks(parts: Assembly) -> None:
    if parts.eval_loader is None and isinstance(parts.scheduler, ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau follows the evaluations. Give `held_out`.")
    metrics = (hooks.Accuracy, hooks.Perplexity)
    names = ["eval/loss", *(hook.name for hook in parts.hooks if isinstance(hook, metrics))]
    # Another's hook may report anything.
    known = all(type(hook).__module__.startswith("isotrain.") for hook in parts.hooks)
    for entry, hook in zip(parts.recipe.hooks, parts.hooks, strict=True):
        watches = isinstance(hook, hooks.EarlyStopping | hooks.SaveBest)
        if parts.eval_loader is None and (watches or isinstance(hook, metrics)):
            raise entry.node.error(f"{entry.type} works on evaluations. Give `held_out`.")
        if watches and known and (metric := vars(hook)["metric"]) not in names:
            raise entry.node.error(f"no hook reports {metric!r}. {suggest(metric, names)}")


def _check_folder(recipe: Recipe) -> None:
    folder: Path = recipe.folder
    if not folders.steps_in(folder / "checkpoints") or not (folder / RESOLVED).exists():
        return
    before, now = read_recipe(folder / RESOLVED).as_data(), recipe.as_data()
    for key in _FIXED_BY_CHECKPOINTS:
        if before[key] != now[key]:
            raise InputError(
                f"{folder} holds a run with {key}: {before[key]}, but now it is {now[key]}. "
                "To start afresh, give another --folder. To resume, change it back, or if only a "
                f"path has moved, delete {folder / RESOLVED}."
            )

"""From a recipe to the objects that it describes."""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from isotrain.errors import InputError
from isotrain.hooks import Hook, Replies
from isotrain.trainer.data import Chat, ImageFolder, Table, Text
from isotrain.trainer.loop import run_length
from isotrain.trainer.recipe.entries import Entry
from isotrain.trainer.recipe.pretrained import loads_by_shard, pretrained, start_adapters
from isotrain.trainer.recipe.schema import Recipe

_MOST_MODULES = 250_000


@dataclass(frozen=True)
class Assembly:
    """`recipe` now has its length settled: `stop_at` within it, and the schedule's total."""

    recipe: Recipe
    dataset: Dataset[Any]
    loader: DataLoader[Any]
    eval_loader: DataLoader[Any] | None
    model: nn.Module
    loss: Any
    optimizer: Optimizer
    scheduler: LRScheduler | None
    hooks: list[Hook]
    weights: str | None
    """For a model that is built on the meta device, where each rank reads its part."""

    @property
    def shift_labels(self) -> bool | None:
        return self.dataset.objective == "next" if isinstance(self.dataset, Text | Chat) else None


def assemble(recipe: Recipe, device: str = "cpu", by_shard: bool = False) -> Assembly:
    """Build everything, the same on each rank. On the meta device the model takes no memory.

    With `by_shard`, a pretrained model that allows it is left there, and has `weights` to load.
    """
    random.seed(recipe.seed)
    np.random.seed(recipe.seed)
    torch.manual_seed(recipe.seed)
    given = recipe.model.arguments if recipe.model.factory is pretrained else {}
    if recipe.data.factory is Chat and given:
        recipe = dataclasses.replace(
            recipe, data=recipe.data.with_defaults(tokenizer=given["name"])
        )
    dataset = _dataset(recipe.data)
    loader, eval_loader = _loaders(recipe, dataset)
    recipe = _with_length(recipe, loader)
    weights = given["name"] if by_shard and given and loads_by_shard(given) else None
    with register_module_module_registration_hook(_counting_modules()):
        with torch.device("meta" if weights else device):
            model = recipe.model.build()
        with torch.device(device):
            loss = recipe.loss.build() if recipe.loss else None
    if not isinstance(model, nn.Module):
        raise recipe.model.node.error(f"this made a {type(model).__name__}, not a module.")
    if weights and getattr(cast(Any, model).config, "quantization_config", None):
        return assemble(recipe, device)  # Only from_pretrained makes the layers for such weights.
    if weights and device != "meta":
        start_adapters(model)
    groups = _parameter_groups(model, recipe)
    # Some optimizers check the device of their parameters, and refuse meta.
    if device == "meta":
        groups = [
            g | {"params": [nn.Parameter(torch.zeros([1] * p.ndim)) for p in g["params"]]}
            for g in groups
        ]
    optimizer = recipe.optimizer.build(groups)
    if weights and optimizer.state and given.get("lora", False) is False:
        return assemble(recipe, device)  # Adagrad makes its state at once, from the weights.
    scheduler = recipe.schedule.build(optimizer) if recipe.schedule else None
    hooks = [_with_tokenizer(entry, dataset).build() for entry in recipe.hooks]
    parts = dataset, loader, eval_loader, model, loss, optimizer, scheduler, hooks
    return Assembly(recipe, *parts, weights)


def _with_tokenizer(entry: Entry, dataset: Any) -> Entry:
    if entry.factory is not Replies:
        return entry
    return entry.with_defaults(tokenizer=getattr(dataset, "tokenizer", None))


def _counting_modules() -> Callable[..., None]:
    """For a size under any name, which would otherwise build until the memory is gone."""
    counts = itertools.count(1)

    def count(*_: Any) -> None:
        if next(counts) > _MOST_MODULES:
            raise InputError(f"it has more than {_MOST_MODULES} modules, the limit.")

    return count


def _dataset(entry: Entry) -> Any:
    dataset = entry.build()
    if isinstance(dataset, IterableDataset):
        return dataset
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise entry.node.error(f"this made a {type(dataset).__name__}, not a data set.")
    if not len(dataset):
        raise entry.node.error("the data set is empty.")
    return dataset


def _loaders(recipe: Recipe, dataset: Any) -> tuple[DataLoader[Any], DataLoader[Any] | None]:
    streamed = isinstance(dataset, IterableDataset)
    if streamed and (recipe.shuffle or isinstance(recipe.held_out, float)):
        raise recipe.data.node.error(
            "an iterable data set cannot be shuffled or split. Give `shuffle: false`, and a `type` "
            "for any `held_out`."
        )
    held_out = None
    if isinstance(recipe.held_out, float):
        dataset, held_out = _split(dataset, recipe.held_out)
    elif recipe.held_out is not None:
        held_out = _dataset(_like(dataset, recipe.data, recipe.held_out))
        for name in ("classes", "features", "vocab_size", "objective"):
            if (ours := getattr(dataset, name, None)) != getattr(held_out, name, ours):
                raise recipe.held_out.node.error(
                    f"its {name} must be the training data's, {ours!r}, but is "
                    f"{getattr(held_out, name)!r}."
                )

    def loader(rows: Any, shuffle: bool) -> DataLoader[Any]:
        source = rows.dataset if isinstance(rows, Subset) else rows
        return DataLoader(
            rows,
            recipe.batch_size,
            shuffle,
            num_workers=recipe.workers,
            collate_fn=source.collate if isinstance(source, Chat) else None,
            generator=torch.Generator().manual_seed(recipe.seed),
        )

    return loader(dataset, recipe.shuffle), None if held_out is None else loader(held_out, False)


def _like(dataset: Any, data: Entry, entry: Entry) -> Entry:
    """Held-out rows may lack a class or order their columns otherwise, so they are told both.

    Held-out chats are read as the training data's are.
    """
    if entry.factory is data.factory is Chat:
        own = ("files", "split", "column", "encoding")
        return entry.with_defaults(**{k: v for k, v in data.arguments.items() if k not in own})
    if entry.factory not in (Table, ImageFolder) or len(entry.args) > 2:
        return entry
    known = {name: getattr(dataset, name, None) for name in ("classes", "features")}
    return entry.with_defaults(**{k: v for k, v in known.items() if v and entry.takes(k)})


def _split(dataset: Any, share: float) -> tuple[Dataset[Any], Dataset[Any]]:
    """The same rows whatever the seed: the end of a text, and else a random choice."""
    count = len(dataset)
    kept = count - max(round(share * count), 1)
    if kept < 1:
        raise InputError(f"held_out={share} leaves none of the {count} rows to train on.")
    order: Any = range(count)
    if not isinstance(dataset, Text):
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    return Subset(dataset, order[:kept]), Subset(dataset, order[kept:])


def _with_length(recipe: Recipe, loader: DataLoader[Any]) -> Recipe:
    steps = run_length(loader, recipe.epochs, recipe.max_steps)
    if recipe.stop_at and recipe.stop_at > (steps or 0):
        # Where a stream's length is not known, its epochs may still end the run first.
        epochs, steps = recipe.epochs if steps is None else None, recipe.stop_at
        recipe = dataclasses.replace(recipe, epochs=epochs, max_steps=steps)
    schedule = recipe.schedule
    # torch's OneCycleLR would let `total_steps` override the length that it was given.
    if schedule and schedule.takes("total_steps") and "steps_per_epoch" not in schedule.kwargs:
        if steps is None and "total_steps" not in schedule.kwargs:
            raise schedule.node.error("the data has no length, so give the recipe `max_steps`.")
        schedule = dataclasses.replace(schedule, kwargs={"total_steps": steps} | schedule.kwargs)
    return dataclasses.replace(recipe, schedule=schedule)


def _parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, Any]]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise recipe.model.node.error("the model has no parameter to train.")
    if recipe.decay_vectors:
        return [{"params": parameters}]
    # The biases of experts are stacked into a matrix.
    spared = {p for name, p in model.named_parameters() if p.ndim <= 1 or name.endswith("bias")}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in spared]},
        {"params": [p for p in parameters if p in spared], "weight_decay": 0.0},
    ]
    if recipe.optimizer.takes("adapt"):
        groups[1]["adapt"] = False
    return [group for group in groups if group["params"]]

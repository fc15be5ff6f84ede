"""Training a recipe. Each rank runs this module on the resolved recipe in the run's folder."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from isotrain import environment
from isotrain.checkpoint.agreement import on_main
from isotrain.engine import Engine
from isotrain.errors import InputError
from isotrain.formats.files import locate, replace_file
from isotrain.formats.remote import RemotePath
from isotrain.formats.staging import move_in
from isotrain.launch import launch
from isotrain.trainer.data import Chat
from isotrain.trainer.data.files import note
from isotrain.trainer.loop import Trainer
from isotrain.trainer.objective import prediction
from isotrain.trainer.recipe.assembly import Assembly, assemble
from isotrain.trainer.recipe.checks import RESOLVED
from isotrain.trainer.recipe.plot import plot_losses
from isotrain.trainer.recipe.schema import Recipe, read_recipe


def start(recipe: Recipe) -> None:
    """Train a checked recipe: on processes of its own, or in this one if that is all or a rank."""
    member = environment.membership()
    if member.rank == 0:
        _write_resolved(recipe)
    if recipe.processes == member.size:
        train(recipe)
    else:
        environment.check_alone()
        command = ["-m", "isotrain.trainer.recipe.job", str(recipe.folder / RESOLVED)]
        launch(command, recipe.processes, layout=recipe.layout, precision=recipe.precision)


def _write_resolved(recipe: Recipe) -> None:
    path = recipe.folder / RESOLVED
    if path.exists() and not path.read_bytes().startswith(b"home: "):
        raise InputError(
            f"The run would overwrite {path}, which it did not write. Give another --folder."
        )
    try:
        recipe.folder.mkdir(parents=True, exist_ok=True)
        replace_file(path, recipe.as_yaml().encode(), path.with_suffix(".partial"))
    except OSError as error:
        raise InputError(
            f"Cannot write to {recipe.folder}: {error.strerror}. Give another --folder."
        ) from None


def train(recipe: Recipe) -> dict[str, float]:
    """Train, and leave the metrics, checkpoints, model and plot in the recipe's folder."""
    folder = recipe.folder
    logs = Path("runs", folder.name).absolute() if isinstance(folder, RemotePath) else folder
    engine = Engine(
        recipe.layout,
        recipe.precision,
        exact_random=recipe.exact_random,
        log_with=("jsonl", *recipe.log_with),
        log_dir=logs,
    )
    parts = assemble(recipe, by_shard=True)
    trainer = Trainer(
        parts.model,
        parts.optimizer,
        parts.loss,
        parts.scheduler,
        hooks=parts.hooks,
        engine=engine,
        folder=folder,
        clip_norm=recipe.clip_norm,
        shift_labels=parts.shift_labels,
    )
    packs = isinstance(parts.dataset, Chat) and parts.dataset.pack
    if parts.weights or packs:
        # The layout `auto` needs the loader. `fit` adds it to the checkpoints.
        with engine.checkpointer.leaving_out("loader"):
            engine.prepare(parts.model, parts.optimizer, parts.loader)
    if parts.weights and (new := engine.load_weights(parts.model, parts.weights, strict=False)):
        note(f"{parts.weights} lacks these, which start at random: {', '.join(new)}.")
    if packs:
        _check_packing(engine, parts)
    try:
        metrics = trainer.fit(
            parts.loader,
            parts.eval_loader,
            epochs=recipe.epochs,
            max_steps=min(filter(None, (recipe.max_steps, recipe.stop_at)), default=None),
            evaluate_every=recipe.evaluate_every,
            report_every=recipe.report_every,
        )
    finally:
        if engine.is_main_process:
            plot_losses(logs / "metrics.jsonl", logs / "loss.svg", folder.name)
    engine.save_model(parts.model, folder / "model")
    if save := getattr(getattr(parts.dataset, "tokenizer", None), "save_pretrained", None):
        on_main(engine.mesh.host_world, "Saving the tokenizer", lambda: _add(save, folder))
    engine.print(f"The run is in {folder}" + f", and its logs are in {logs}" * (logs != folder))
    return metrics


def _add(save: Callable[[str], object], folder: Path) -> None:
    """Put files beside the model, for a library that writes only to a disk."""
    with tempfile.TemporaryDirectory() as staging:
        save(staging)
        move_in(Path(staging), folder / "model", ())


@torch.no_grad()
def _check_packing(engine: Engine, parts: Assembly) -> None:
    """Recurrent layers and some older models read on across the start of a chat."""
    tokens = torch.arange(8, device=engine.device).repeat(4, 1)
    tokens[1::2, :4] += 8
    positions = torch.arange(8, device=engine.device).repeat(4, 1)
    positions[:2] %= 4
    batch = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    logits = prediction(parts.model.eval(), batch, has_target=False)[:, 4:].float()
    packed, joined = (logits[::2] - logits[1::2]).abs().flatten(1).sum(1).tolist()
    if packed > joined / 10:
        raise parts.recipe.model.node.error(
            "it lets a chat see the one before it in a packed row. Give the data `pack: false`."
        )


if __name__ == "__main__":
    train(read_recipe(locate(sys.argv[1])))

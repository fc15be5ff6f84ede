"""`isotrain train`: run a recipe."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer


def train(
    recipe: Annotated[Path, typer.Argument(help="The recipe: a YAML, JSON or TOML file.")],
    processes: Annotated[
        int | None, typer.Option("-n", "--num-processes", min=1, help="Processes to start.")
    ] = None,
    layout: Annotated[str | None, typer.Option(help="Such as dp=2,tp=2,zero=1.")] = None,
    precision: Annotated[str | None, typer.Option(help="fp32, bf16, fp16 or fp8.")] = None,
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, help="Stop at this step. A shorter run keeps the recipe's schedule."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in optimizer.lr=1e-3."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(help="Where the run goes, and resumes from.", show_default="runs/RECIPE"),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Check the recipe, print it resolved, and stop.")
    ] = False,
) -> None:
    """Train the model that a recipe describes, or resume it."""
    from isotrain.trainer.recipe import document

    flags = {"processes": processes, "layout": layout, "precision": precision, "stop_at": max_steps}
    given = [f"{key}={value}" for key, value in flags.items() if value is not None]
    # Before torch is imported, so that a file past a limit is refused at once.
    root = document.read_document(recipe, [*(settings or ()), *given])
    from isotrain.formats.files import locate
    from isotrain.trainer.recipe import checks, job, schema

    wanted = schema.recipe_in(root, recipe)
    if folder is not None:
        wanted = dataclasses.replace(wanted, folder=locate(folder).resolve())
    resolved = checks.checked(wanted)
    if check:
        print(resolved.as_yaml(), end="")
    else:
        job.start(resolved)

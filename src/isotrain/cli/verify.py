"""`isotrain verify`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isotrain.cli.output import AsJson, print_columns, print_json

if TYPE_CHECKING:
    from isotrain.verify.verdict import Difference, Verdict


# fmt: off
def command(
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT", help="With its own arguments.")],
    processes: Annotated[int | None, typer.Option(
        "-n", help="Ranks of the layout's run.", show_default="as for launch")] = None,
    layout: Annotated[str | None, typer.Option(help="Such as dp=2,tp=2,zero=1.")] = None,
    front_end: Annotated[str | None, typer.Option(
        "--with", help="transformers: as for launch.")] = None,
    steps: Annotated[int, typer.Option(help="The optimizer steps to compare.")] = 3,
    precision: Annotated[str | None, typer.Option(help="For both runs.")] = None,
    config: Annotated[Path | None, typer.Option(help="A config file, as for launch.")] = None,
    tolerance: Annotated[float | None, typer.Option(
        help="The relative difference that counts as rounding.",
        show_default="by precision: 1e-3 in float32")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare a layout with one process. The script's files stay untouched."""
    from isotrain.verify import verify

    verdict = verify(
        ["-m", *script] if module else script,
        processes,
        layout=layout,
        precision=precision,
        config=config,
        front_end=front_end,
        steps=steps,
        tolerance=tolerance,
        announce=lambda what: print(f"{what} ...", file=sys.stderr),
    )
    if as_json:
        print_json({"same": verdict.first is None, **dataclasses.asdict(verdict)})
    else:
        _print_table(verdict)
        _print_conclusion(verdict, steps)
    raise typer.Exit(0 if verdict.first is None else 1)
# fmt: on


def _print_table(verdict: "Verdict") -> None:
    rows = [["step", "batch", "loss", "loss diff", "gradient diff", "update diff", ""]]
    for step in verdict.steps:
        batch = step.worst.get("batch")
        rows.append(
            [
                str(step.number),
                "-" if batch is None else "differs" if batch.is_fault else "same",
                f"{step.losses[-1]:.6g}" if step.losses else "-",
                *(_cell(step.worst.get(kind)) for kind in ("loss", "gradient", "weight")),
                "FAULT" if any(found.is_fault for found in step.worst.values()) else "ok",
            ]
        )
    print_columns(rows, str.rjust)


def _cell(found: "Difference | None") -> str:
    return "-" if found is None else f"{found.error:.1e}" if found.error else "0"


def _print_conclusion(verdict: "Verdict", asked: int) -> None:
    count, first = len(verdict.steps), verdict.first
    if first is None:
        print(
            f"\nThe layout '{verdict.layout}' equals one process for {count} "
            f"step{'s' * (count > 1)}{', all that the script takes' * (count < asked)}, within "
            f"rounding ({verdict.tolerance:g})."
        )
    else:
        print(f"\nThe layout '{verdict.layout}' parts from one process at step {first.step}.")
        print(f"First difference: {first.subject}, {first.detail}.")
        gradient = verdict.steps[first.step - 1].worst.get("gradient")
        if first.name is None and gradient is not None and gradient.is_fault and gradient.name:
            print(f"Furthest off: {gradient.subject}, {gradient.detail}.")
    for cause in verdict.causes:
        print(f"Likely cause: {cause}")
    for warning in verdict.warnings:
        print(f"Warning: {warning}")

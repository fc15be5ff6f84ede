"""`isotrain plan`: rank layouts by predicted time and memory, without loading a weight."""

from __future__ import annotations

import dataclasses
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isotrain import environment
from isotrain.cli.output import AsJson, print_json
from isotrain.errors import InputError, IsotrainError, suggest
from isotrain.layout import Layout

if TYPE_CHECKING:
    from isotrain.cli.sources import ModelSource
    from isotrain.planner.report import PlanReport

_MOST_PROCESSES, _MOST_ROWS, _MOST_TOKENS, _MOST_SHOWN = 1 << 16, 1 << 20, 1 << 20, 100
_MOST_ROWS_EACH, _MOST_SPLIT, _MOST_MICRO_BATCHES = 1 << 16, 1 << 10, 1 << 12
_MEASURED_STEPS = 5
_OPTIMIZERS = ("adamw", "adam", "sgd", "momentum")


def plan(
    model: Annotated[str, typer.Argument(
        help="A zoo preset, a folder with a config.json, a Hub name, or file.py:function.")],
    batch: Annotated[int, typer.Option(
        min=1, max=_MOST_ROWS, help="Rows in the global batch.")],
    processes: Annotated[int, typer.Option(
        "-n", "--num-processes", min=1, max=_MOST_PROCESSES, help="Processes on all hosts.")] = 1,
    seq: Annotated[int | None, typer.Option(
        min=2, max=_MOST_TOKENS, help="Tokens in a row. Default: the context, up to 2048.")] = None,
    memory: Annotated[str | None, typer.Option(
        help="What tensors may take on each rank, such as 4GiB. Default: the hardware's.")] = None,
    hardware: Annotated[str | None, typer.Option(
        help="a100, h100, h200 or a file. Default: this machine, calibrated.")] = None,
    precision: Annotated[str | None, typer.Option(
        help="As for launch. Default: bf16 on GPUs, fp32 on CPUs.")] = None,
    optimizer: Annotated[str, typer.Option(help=", ".join(_OPTIMIZERS) + ".")] = "adamw",
    layouts: Annotated[list[str] | None, typer.Option(
        "--layout", help="Predict this layout in place of a search. May be repeated.")] = None,
    top: Annotated[int, typer.Option(min=1, max=_MOST_SHOWN, help="Layouts to show.")] = 10,
    measure: Annotated[int, typer.Option(
        min=0, max=_MOST_SHOWN, metavar="K", help="Run the best K here; rank by the clock.")] = 0,
    recalibrate: Annotated[bool, typer.Option(
        "--recalibrate", help="Time this machine again.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page with charts.")] = None,
    as_json: AsJson = False,
) -> None:  # fmt: skip
    """Rank a model's layouts by predicted time and memory. Exit 1 if none fits."""
    if hardware and (measure or recalibrate):
        raise InputError("--measure and --recalibrate run on this machine. Leave --hardware out.")
    if (optimizer := optimizer.strip().lower()) not in _OPTIMIZERS:
        raise InputError(f"--optimizer {optimizer} is not valid. {suggest(optimizer, _OPTIMIZERS)}")
    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise InputError(f"Cannot write {html}: name a file in a folder that exists.")
    asked = [Layout.parse(text).resolve(processes) for text in layouts or ()]
    if any(layout.auto for layout in asked):
        raise InputError("Without --layout, plan searches all layouts. Leave --layout auto out.")
    _check_limits(batch, processes, asked)

    # Collecting garbage among torch's and transformers' modules would take seconds in all.
    gc.set_threshold(100_000, 50, 100)
    from isotrain.cli.sources import ModelSource
    from isotrain.config import Precision
    from isotrain.planner import calibration, search
    from isotrain.planner import hardware as machines
    from isotrain.planner.cost import CostModel
    from isotrain.planner.report import PlanReport
    from isotrain.planner.workload import STEPPERS, Untraceable, Workload
    from isotrain.units import parse_size

    limit = None if memory is None else parse_size(memory)
    numbers = Precision.parse(precision) if precision else None
    machine = machines.find(hardware) if hardware else None
    source = ModelSource(model)
    module, sample = source.weightless(batch, seq)
    machine = machine or calibration.of_this_host(processes, recalibrate)
    if processes % (hosts := -(-processes // machine.ranks_per_host)):
        raise InputError(
            f"{processes} processes do not divide evenly over {hosts} hosts of "
            f"{machine.ranks_per_host}. Use -n {processes // hosts * hosts}."
        )
    if measure and hosts > 1:
        raise InputError(f"--measure runs on this host, which has {machine.ranks_per_host} GPUs.")
    numbers = numbers or Precision("bf16" if machine.gpu else "fp32")
    limit, shown = limit or machine.usable_memory, max(top, measure)
    try:
        stepper, fuses = STEPPERS[optimizer], environment.switch("fuse")
        workload = Workload(module, sample, stepper, numbers, on_gpu=machine.gpu, fuses=fuses)
        costs = CostModel(workload, machine)
        if asked:
            ranking = search.rank_given(costs, asked, limit, shown)
        else:
            ranking = search.rank_layouts(costs, processes, limit, shown)
    except Untraceable as error:
        raise InputError(f"Cannot run {model} on the batch: {error}") from None

    larger = None if ranking.fits or asked else search.fewest_that_fit(costs, ranking)
    report = PlanReport(model, costs, ranking, larger)
    if measure and ranking.fits:
        report = _measured(report, source, measure)
    _show(report, html, as_json)
    raise typer.Exit(0 if ranking.fits else 1)


def _check_limits(batch: int, processes: int, asked: list[Layout]) -> None:
    """Tracing takes time and memory in proportion to these."""
    data_ranks = min((layout.dp or 1 for layout in asked), default=processes)
    if (rows := -(-batch // data_ranks)) > _MOST_ROWS_EACH:
        raise InputError(
            f"--batch {batch} gives a rank {rows} rows, and plan's limit is {_MOST_ROWS_EACH}. Use "
            "more data-parallel processes, or plan one step of an accumulation."
        )
    for layout in asked:
        if layout.tp * layout.cp > _MOST_SPLIT or layout.micro > _MOST_MICRO_BATCHES:
            raise InputError(
                f"The layout '{layout}' is past plan's limits: {_MOST_SPLIT} for tp × cp, and "
                f"{_MOST_MICRO_BATCHES} for micro."
            )


def _measured(report: PlanReport, source: ModelSource, count: int) -> PlanReport:
    """Each layout gets a job of its own, so that one which runs out of memory ends only itself."""
    from isotrain.cli.trials import Trial
    from isotrain.launch.notebook import notebook_launcher
    from isotrain.planner.report import Measurement

    workload, ranking, measured = report.model.workload, report.ranking, {}
    for prediction in [p for p in ranking.predictions if p.peak_bytes <= ranking.limit][:count]:
        layout = str(prediction.layout)
        print(f"measuring {layout}", file=sys.stderr)
        settings = layout, str(workload.precision), workload.stepper
        trial = Trial(source.build, workload.sample, workload.loss, *settings)
        try:
            measured[prediction.layout] = notebook_launcher(
                lambda trial: Measurement(trial.seconds(_MEASURED_STEPS), trial.footprint()[0]),
                (trial,),
                ranking.processes,
                layout=layout,
            )
        except IsotrainError as error:
            print(f"{layout} did not run: {error}", file=sys.stderr)
    if not measured:
        raise IsotrainError("None of the layouts ran. Leave --measure out to see the predictions.")
    return dataclasses.replace(report, measured=measured)


def _show(report: PlanReport, html: Path | None, as_json: bool) -> None:
    from isotrain.planner.page import page

    if as_json:
        print_json(report.as_values())
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(report).encode(encoding, "backslashreplace").decode(encoding))
    if html is not None:
        try:
            html.write_text(page(report), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise InputError(f"Cannot write {html}: {error.strerror}.") from None

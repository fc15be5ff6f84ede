"""`isotrain ckpt`: look into, check, compare and convert checkpoints."""

import gc
import importlib
import math
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from isotrain.cli.output import AsJson, print_columns, print_json, progress_bar
from isotrain.errors import InputError
from isotrain.units import decimal_size

app = typer.Typer(
    help="Inspect, check, compare and convert checkpoints of any supported format.",
    no_args_is_help=True,
)


@app.callback()
def _before_command(context: typer.Context) -> None:
    if context.invoked_subcommand != "convert":
        _import_torch_quickly()


def _import_torch_quickly() -> None:
    """Collecting garbage among torch's modules, at import and at exit, wastes half a second."""
    if "torch" not in sys.modules and "--help" not in sys.argv:
        gc.disable()
        importlib.import_module("isotrain.formats.recognition")
        gc.freeze()
        gc.enable()


Checkpoint = Annotated[str, typer.Argument(help="A folder, a file, a URL or a Hub name.")]
WeightsOnly = Annotated[
    bool, typer.Option("--weights-only", help="Take only the model of a training checkpoint.")
]


@app.command()
def inspect(path: Checkpoint, as_json: AsJson = False) -> None:
    """Show a checkpoint's format and tensors, without reading their data."""
    from isotrain.formats import open_checkpoint
    from isotrain.formats.summary import summarize

    summary = summarize(open_checkpoint(path))
    if as_json:
        print_json(summary)
        return
    tensors, values, notes = (summary.pop(key) for key in ("tensors", "values", "notes"))
    if (summary["bytes"] or 0) >= 1000:
        summary["bytes"] = f"{summary['bytes']} ({decimal_size(summary['bytes'])})"
    shown = {key: fact for key, fact in summary.items() if fact not in (None, [], {})}
    print_columns([[key.replace("_", " "), _words(fact)] for key, fact in shown.items()])
    print()
    rows = [
        [t["name"], t["dtype"], t["shape"], t["dtype"] and decimal_size(t["bytes"]), t["placement"]]
        for t in sorted(tensors, key=lambda tensor: _natural(tensor["name"]))
    ]
    print_columns(rows)
    if values:
        print()
        print_columns([[name, f"= {_shorten(repr(value))}"] for name, value in values.items()])
    _print_notes(notes)


@app.command()
def check(path: Checkpoint, as_json: AsJson = False) -> None:
    """Read all of a checkpoint and verify its checksums. Exit 1 if it is damaged."""
    from isotrain.formats import CheckpointError, NoCheckpoint, open_checkpoint

    report: dict[str, Any] = {"path": path, "format": None, "tensor_count": None, "notes": []}
    try:
        reader = open_checkpoint(path)
        report = {
            "path": str(reader.path),
            "format": reader.format,
            "tensor_count": len(reader.listing()),
            "notes": reader.notes,
        }
        problems = reader.check()
    except NoCheckpoint:
        raise
    except CheckpointError as error:
        problems = [str(error)]
    if as_json:
        print_json({"ok": not problems, **report, "problems": problems})
    elif problems:
        print_columns([[problem] for problem in problems])
        print(f"{report['path']} is not whole: {len(problems)} problem(s).")
    else:
        print(f"{report['path']} is whole: {report['tensor_count']} tensors, {report['format']}.")
        _print_notes(report["notes"])
    raise typer.Exit(1 if problems else 0)


@app.command()
def diff(
    a: Checkpoint,
    b: Checkpoint,
    atol: Annotated[float | None, typer.Option(min=0, help="Absolute tolerance.")] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="Tolerance relative to A.")] = None,
    weights_only: WeightsOnly = False,
    as_json: AsJson = False,
) -> None:
    """Compare two checkpoints, bit for bit unless a tolerance is given. Exit 1 if they differ."""
    from isotrain.formats import open_checkpoint
    from isotrain.formats.compare import compare

    tolerance = None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0)
    if tolerance and math.isnan(sum(tolerance)):
        raise InputError("--atol and --rtol must be numbers.")
    first, second = open_checkpoint(a), open_checkpoint(b)
    with progress_bar("Comparing") as progress:
        result = compare(first, second, tolerance, weights_only, progress)
    if as_json:
        print_json({"same": result.same, **asdict(result)})
    else:
        rows = [[name, "only in A"] for name in result.only_in_a]
        rows += [[name, "only in B"] for name in result.only_in_b]
        for found in result.different:
            parts = [] if found.a == found.b else [f"{found.a} against {found.b}"]
            if found.elements:
                parts.append(
                    f"{found.elements} element(s) differ, by up to {found.max_absolute:.3g}; "
                    f"relative error {found.relative_error:.3g}"
                )
            rows.append([found.name, "; ".join(parts)])
        print_columns(rows)
        print(
            f"Compared {result.scope}: {result.equal} equal, {len(result.different)} different, "
            f"{len(result.only_in_a)} only in A, {len(result.only_in_b)} only in B."
        )
    raise typer.Exit(0 if result.same else 1)


@app.command()
def convert(
    source: Checkpoint,
    destination: Annotated[str, typer.Argument(help="The folder to make, or its URL.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="isotrain, hf, orbax, mlc or dcp.")],
    select: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep only these names. Repeatable.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Cast floating-point tensors: bf16, fp16, fp32 or fp64.")
    ] = None,
    rules: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Rename and rearrange; or flax, to-flax. Repeatable."),
    ] = None,
    weights_only: WeightsOnly = False,
    model: Annotated[
        int | None, typer.Option(min=0, help="Take only this one of several models, from 0.")
    ] = None,
    config_from: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Take config and tokenizer files from here.")
    ] = None,
    param_order: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Names, one a line, for an optimizer that has none."),
    ] = None,
    like: Annotated[
        str | None,
        typer.Option(help="orbax: lay Adam's state out as this checkpoint does."),
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="SCHEME", help="mlc: q4f16_1, q4f32_1, q3f16_1, q0f16 or q0f32."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="mlc: store float32 as raw (default) or f32-to-bf16.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="hf: such as 500MB. 5GB by default.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the destination.")] = False,
    as_json: AsJson = False,
) -> None:
    """Convert a checkpoint, a tensor at a time. The destination appears only when it is whole."""
    from isotrain.formats.rules.schema import load_rules

    # Before torch is imported, so that a file past a limit is refused at once.
    for name in rules or ():
        load_rules(name)
    _import_torch_quickly()
    from isotrain.formats import convert as conversion

    shard_bytes = None
    if max_shard_size is not None:
        from isotrain.units import parse_size

        shard_bytes = parse_size(max_shard_size)
    options = conversion.Options(
        to=to,
        select=select or (),
        dtype=dtype,
        rules=rules or (),
        weights_only=weights_only,
        model=model,
        param_order=param_order,
        config_from=config_from,
        like=like,
        quantize=quantize,
        encoding=encoding,
        max_shard_bytes=shard_bytes,
        force=force,
    )
    with _exiting_on_sigterm(), progress_bar("Converting") as progress:
        report = conversion.convert(source, destination, options, progress)
    if as_json:
        print_json({"destination": destination, "format": to, **asdict(report)})
        return
    print(
        f"Wrote {report.tensors} tensors to {destination}: {decimal_size(report.source_bytes)} of "
        f"{report.source_format} became {decimal_size(report.written_bytes)} of {to}."
    )
    if quantization := report.quantization:
        print(
            "{scheme}: {bits_per_parameter:.2f} bits a parameter; relative error "
            "{relative_error:.3g}, at worst {worst_relative_error:.3g} "
            "in {worst_tensor}.".format(**quantization)
        )
    _print_notes(report.notes)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turns the signal into an exception, so that the partial destination is removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _natural(name: str) -> list[tuple[int, str]]:
    """Sorts layer 2 before layer 10."""
    return [(len(key) if key.isdigit() else 0, key) for key in re.split(r"(\d+)", name)]


def _words(fact: Any) -> str:
    if isinstance(fact, dict):
        return ", ".join(f"{key.replace('_', ' ')}: {_words(value)}" for key, value in fact.items())
    if isinstance(fact, list):
        return ("; " if fact and isinstance(fact[0], dict) else " ").join(map(_words, fact))
    return str(fact)


def _shorten(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:97]}..."


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"note: {note}", file=sys.stderr)

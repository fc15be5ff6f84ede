"""The `isotrain` command. Command modules import torch only inside their functions."""

import sys

import typer

from isotrain import __version__
from isotrain.cli import ckpt, config, env, launch, plan, train, verify
from isotrain.errors import InputError, IsotrainError

app = typer.Typer(
    help="Your PyTorch loop, on any parallel layout, with the numbers of one process.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("launch", cls=launch.Command)(launch.command)
app.command("verify", cls=launch.Command)(verify.command)
app.command("env")(env.command)
app.command()(plan.plan)
app.command()(train.train)
app.add_typer(ckpt.app, name="ckpt")
app.add_typer(config.app, name="config")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"isotrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Options that come before the command."""


def main() -> None:
    """Exit 0 on success, 1 if the job failed or the answer is no, 2 on bad input."""
    try:
        app(prog_name="isotrain")
    except IsotrainError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

"""Start the two runs, one after the other, and judge what they noted."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from isotrain import config as configs
from isotrain import environment
from isotrain.errors import InputError, IsotrainError
from isotrain.integrations.script import command_with
from isotrain.launch import JobFailed, launch
from isotrain.launch.hosts import Hosts
from isotrain.launch.start import process_count, way_to_start
from isotrain.layout import Layout
from isotrain.verify import journal
from isotrain.verify.verdict import Verdict, judge

_ENTRY = "isotrain.verify.script"
_LAST_LINES = 15
# A loader's workers open sockets in TMPDIR, and the whole path of one has at most 103 bytes.
_SHORT_ENOUGH = 64


def verify(
    command: Sequence[str],
    processes: int | None = None,
    *,
    layout: str | None = None,
    precision: str | None = None,
    config: Path | None = None,
    front_end: str | None = None,
    steps: int = 3,
    tolerance: float | None = None,
    announce: Callable[[str], None] = lambda what: None,
) -> Verdict:
    """Compare the first `steps` of `[script, ...]` or `["-m", module, ...]` with one process."""
    if steps < 1:
        raise InputError(f"--steps {steps} is not valid: give 1 or more.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance {tolerance:g} is not valid: give a number above 0.")
    start = way_to_start(list(command), "fork")
    command = command if front_end is None else command_with(front_end, list(command))
    settings = configs.load(config or environment.setting("config"))
    chosen = Layout.parse(layout or environment.setting("layout") or settings.layout or Layout())
    processes = process_count(processes, settings.launch, chosen, Hosts(), environment.snapshot())

    with _scratch() as (folder, short_name):

        def run(is_reference: bool, where: str) -> None:
            announce(f"Running {where}")
            # A layout that is given here beats the script's own.
            forced = "dp=1" if is_reference else layout
            orders = {"folder": str(folder), "is_reference": is_reference, "steps": steps}
            orders |= {"layout": forced, "temporary": str(short_name)}
            with (folder / "output").open("w+", errors="replace") as output:
                try:
                    launch(
                        ["-m", _ENTRY, json.dumps(orders), *command],
                        1 if is_reference else processes,
                        layout=forced,
                        precision=precision,
                        config=config,
                        env={"PYTHONHASHSEED": environment.variable("PYTHONHASHSEED") or 0},
                        max_restarts=0,
                        start=start,
                        stdout=output,
                        stderr=output,
                    )
                except JobFailed as failure:
                    output.seek(0)
                    last = "".join(output.readlines()[-_LAST_LINES:])
                    said = f"Its last output:\n{last}\n" if last else "\n"
                    raise IsotrainError(f"The script failed {where}. {said}{failure}") from None

        run(True, "in one process")
        reference = journal.read(folder, journal.REFERENCE)
        _refuse_if_idle(reference)
        shutil.rmtree(folder / "first", ignore_errors=True)
        run(False, f"on {processes} processes" if processes > 1 else "in the layout")
        ranks = [journal.read(folder, f"rank-{rank}") for rank in range(processes)]
    return judge(reference, ranks, tolerance)


@contextlib.contextmanager
def _scratch() -> Iterator[tuple[Path, Path]]:
    """A temporary folder, and a short name for it."""
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="isotrain-"))
        folder = short_name = Path(name).resolve()
        if len(bytes(folder)) > _SHORT_ENOUGH:
            with contextlib.suppress(OSError):
                name = stack.enter_context(tempfile.TemporaryDirectory("", "isotrain-", "/tmp"))
                Path(name, "tmp").symlink_to(folder)
                short_name = Path(name, "tmp")
        yield folder, short_name


def _refuse_if_idle(reference: dict[journal.Key, journal.Entry]) -> None:
    kinds = {kind for _, kind, _ in reference}
    if "engine" not in kinds:
        raise InputError(
            "The script made no Engine, so there is nothing to compare. verify takes a script "
            "that uses isotrain.Engine, Trainer or isotrain.accelerate. For transformers' Trainer, "
            "add --with transformers."
        )
    if "weight" not in kinds:
        raise InputError(
            "The script stepped no prepared optimizer, so there is nothing to compare. Pass the "
            "optimizer to engine.prepare; if the script resumed a finished run, point it at "
            "another folder."
        )

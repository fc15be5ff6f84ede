"""One process of a verified run: `python -m isotrain.verify.script ORDERS SCRIPT ...`."""

import contextlib
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain import environment
from isotrain.formats.base import dtype_name
from isotrain.launch.rank import run_main
from isotrain.observer import observing
from isotrain.verify.fence import fence
from isotrain.verify.journal import REFERENCE
from isotrain.verify.overlay import Overlay
from isotrain.verify.softmax import WideCrossEntropy
from isotrain.verify.watched import Witness


def main(orders: dict[str, Any], command: list[str]) -> dict[str, Any]:
    folder, rank = Path(orders["folder"]), environment.membership().rank
    name = REFERENCE if orders["is_reference"] else f"rank-{rank}"
    witness = Witness(folder, name, orders["steps"], orders["layout"])
    _hear_autocast(witness)
    tempfile.tempdir = None
    environment.export({"TMPDIR": orders["temporary"]})
    # The Engine cannot reach the launcher's marker from inside, and verify has an error of its own.
    if marker := environment.setting("unused"):
        Path(marker).unlink(missing_ok=True)
    _protect_files(folder, folder / ("first" if orders["is_reference"] else "second"))
    # A script without a seed must still start both runs alike. Other ranks start otherwise, as
    # they would in a real job.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    with observing(witness), WideCrossEntropy():
        return run_main(command)


def _hear_autocast(witness: Witness) -> None:
    """A script's own autocast rounds more coarsely than its gradients' dtype shows."""
    enter: Callable[[torch.autocast], Any] = torch.autocast.__enter__
    heard = set()

    def noted(self: torch.autocast) -> Any:
        entered = enter(self)
        if torch.is_grad_enabled() and torch.is_autocast_enabled(self.device):
            dtype = dtype_name(torch.get_autocast_dtype(self.device))
            if dtype not in heard:
                heard.add(dtype)
                witness.note("autocast", dtype=dtype)
        return entered

    torch.autocast.__enter__ = noted  # type: ignore[method-assign]


def _protect_files(folder: Path, own: Path) -> None:
    sys.dont_write_bytecode = True
    environment.export({"WANDB_MODE": "disabled", "MLFLOW_TRACKING_URI": f"sqlite:///{own}.db"})
    environment.export(
        {"TORCHINDUCTOR_CACHE_DIR": folder / "compiled", "TRITON_CACHE_DIR": folder / "triton"}
    )
    # A cache around the script's own folder would leave that folder open.
    caches = [path for path in environment.cache_folders() if not Path.cwd().is_relative_to(path)]
    for cache in caches:
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    fence([folder, *caches, Path("/dev"), Path("/proc")])
    Overlay(own, [folder, *caches]).install()


if __name__ == "__main__":
    _globals = main(json.loads(sys.argv[1]), sys.argv[2:])

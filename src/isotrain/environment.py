"""The only module that reads environment variables."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from isotrain.errors import InputError, IsotrainWarning


@dataclass(frozen=True)
class Membership:
    """This process's place in its job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str | None = None
    # Whether the launcher gave the two local values; if not, they assume a single host.
    knows_host: bool = True


# Each launcher's variables for rank, size, local rank and local size. The innermost comes first:
# torchrun may run under mpirun, and mpirun under SLURM.
_LAUNCHERS = {
    "torch": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": tuple(
        f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    ),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "MVAPICH": tuple(
        f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    ),
}
# SLURM numbers its batch, extern and interactive steps from here up.
_SPECIAL_SLURM_STEPS = 0xFFFFFFF0


def membership() -> Membership:
    """What the launcher says about this process; alone if there was no launcher."""
    for launcher, names in _LAUNCHERS.items():
        if not (variable(names[0]) and variable(names[1])):
            continue
        # srun sets the PMI variables too, but its own say more.
        if launcher != "MPICH" or variable(names[2]) or not _in_slurm_step():
            return _member(launcher, names[0], names[1], names[2], number(names[3]))
    if _in_slurm_step():
        counts = variable("SLURM_STEP_TASKS_PER_NODE") or variable("SLURM_TASKS_PER_NODE")
        local_size = _slurm_tasks(counts, number("SLURM_NODEID") or 0) if counts else None
        size = "SLURM_STEP_NUM_TASKS" if variable("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        return _member("SLURM", "SLURM_PROCID", size, "SLURM_LOCALID", local_size)
    return Membership()


def _member(
    launcher: str, rank_name: str, size_name: str, local_name: str, local_size: int | None
) -> Membership:
    rank, size, local_rank = number(rank_name) or 0, number(size_name) or 0, number(local_name)
    if not 0 <= rank < size:
        raise InputError(f"{rank_name}={rank} does not fit {size_name}={size}. Set or unset both.")
    known = local_rank is not None and local_size is not None
    local_rank = rank if local_rank is None else local_rank
    return Membership(rank, size, local_rank, local_size or size, launcher, known)


def _in_slurm_step() -> bool:
    """Whether srun started this process as a task. A batch script or a shell is not one."""
    if not variable("SLURM_PROCID") or (variable("SLURM_PTY_PORT") and _typed_at_a_prompt()):
        return False
    if (step := number("SLURM_STEP_ID" if variable("SLURM_STEP_ID") else "SLURM_STEPID")) is None:
        return bool(variable("SLURM_STEP_NUM_TASKS") or variable("SLURM_STEP_NODELIST"))
    return 0 <= step < _SPECIAL_SLURM_STEPS


def _typed_at_a_prompt() -> bool:
    """Tells a command in the shell of `srun --pty` from a task that only inherited its variables.

    A shell gives each command a process group, and srun's own tasks have no terminal or lead it.
    """
    try:
        Path(os.ctermid()).open().close()
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def check_alone() -> None:
    """For a process that no launcher has given a rank: say so if a scheduler expects several."""
    for name in ("PET_NNODES", "PET_NPROC_PER_NODE"):
        if (most := (variable(name) or "").rpartition(":")[2]).isdecimal() and int(most) > 1:
            raise InputError(
                f"{name}={variable(name)} asks for several processes, but this one has no launcher "
                "and would train alone. Start it with `isotrain launch`, or unset the variable."
            )
    name = max(("SLURM_NTASKS", "SLURM_JOB_NUM_NODES"), key=lambda name: number(name) or 0)
    if (number(name) or 0) > 1:
        warnings.warn(
            f"{name}={number(name)}, but srun did not start this process, so it trains alone. To "
            "use the whole allocation, put `srun` before the command.",
            IsotrainWarning,
            stacklevel=2,
        )


def torchrun_flags() -> dict[str, str]:
    """The flags that torchrun would take from `PET_` variables, which Kubeflow sets."""
    found = {name: value.strip() for name, value in os.environ.items() if name.startswith("PET_")}
    return {name.removeprefix("PET_").lower(): value for name, value in found.items() if value}


def _slurm_tasks(counts: str, node: int) -> int | None:
    """One node's entry in a list such as `2(x3),1`."""
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return None


def variable(name: str) -> str | None:
    """The value of an environment variable, if it is set and not empty."""
    return os.environ.get(name) or None


def switch(name: str) -> bool | None:
    """One of isotrain's settings that is on or off, if it is set."""
    words = {"1": True, "true": True, "0": False, "false": False}
    if (word := setting(name)) is not None and word.strip().lower() not in words:
        raise InputError(f"ISOTRAIN_{name.upper()}={word} is not valid. Use 1 or 0.")
    return None if word is None else words[word.strip().lower()]


def number(name: str) -> int | None:
    """The value of a variable that holds a whole number."""
    try:
        return None if (text := variable(name)) is None else int(text)
    except ValueError:
        raise InputError(f"{name}={variable(name)} is not a whole number.") from None


def seconds(name: str, default: float) -> float:
    """The value of `ISOTRAIN_<NAME>`, which is a length of time."""
    try:
        value = float(setting(name) or default)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"ISOTRAIN_{name.upper()}={setting(name)} is not a number of seconds.")
    return value


def snapshot() -> dict[str, str]:
    """A copy of the whole environment, from which to make a child's."""
    return dict(os.environ)


def export(variables: Mapping[str, object], overwrite: bool = True) -> None:
    """Set variables for the libraries in this process, and for its children."""
    os.environ.update({k: str(v) for k, v in variables.items() if overwrite or not variable(k)})


def setting(name: str) -> str | None:
    """The value of `ISOTRAIN_<NAME>`, if it is set and not empty."""
    return os.environ.get(f"ISOTRAIN_{name.upper()}") or None


def user_config_folder() -> Path:
    """Where this user's own isotrain config lives."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "isotrain"


def accelerate_default_config() -> Path:
    """Where `accelerate config` saves its answers."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    return home.expanduser() / "accelerate" / "default_config.yaml"


def user_cache_folder() -> Path:
    """Where isotrain keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "isotrain"


def cache_folders() -> list[Path]:
    """Where isotrain, torch and Hugging Face keep what they can download or make again."""
    named = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "ISOTRAIN_OFFLOAD_DIR")
    usual = [user_cache_folder().with_name(name) for name in ("isotrain", "huggingface", "torch")]
    return usual + [Path(path).expanduser() for path in map(variable, named) if path]

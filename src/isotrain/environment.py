"""The only module that reads environment variables."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Membership:
    """This process's place in its job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def membership() -> Membership:
    """What the launcher says about this process; alone if there was no launcher."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return Membership(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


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

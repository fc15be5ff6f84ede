"""A Trainer's `checkpoint-N` folders, on a disk or in a store. One process makes these calls.

A folder is whole once it has its `trainer_state.json`. On a disk it also gets its name only then.
"""

import re
from pathlib import Path

from isotrain.formats import files
from isotrain.formats.remote import RemotePath
from isotrain.formats.staging import swap_in

TRAINER_STATE = "trainer_state.json"
# With "optimizer" in its name, a Trainer without isotrain fails to resume from the checkpoint. It
# would otherwise go on with a new optimizer, and not say so.
ENGINE_STATE = "optimizer-isotrain"

_NAME = re.compile(r"checkpoint-([0-9]+)")
_DRAFT = ".saving-checkpoint"


def whole_ones(root: Path) -> list[Path]:
    """Oldest first."""
    steps = {int(m[1]): path for path in files.children(root) if (m := _NAME.fullmatch(path.name))}
    return [steps[step] for step in sorted(steps) if (steps[step] / TRAINER_STATE).is_file()]


def begin(folder: Path) -> Path:
    """Where to write the checkpoint that is to be `folder`."""
    if not isinstance(folder, RemotePath):
        draft, probe = folder.with_name(_DRAFT), folder.with_name(f"{_DRAFT}-probe")
        files.remove([draft, probe])
        files.make_folder(probe)
        if files.try_rename(probe, draft):
            return draft
        files.remove([probe])
    delete(folder)
    files.make_folder(folder)
    return folder


def commit(draft: Path, folder: Path, state: bytes) -> None:
    for file in files.files_under(draft):
        files.sync(file)
    files.replace_file(draft / TRAINER_STATE, state, draft / f".{TRAINER_STATE}")
    if draft != folder:
        files.remove([draft.with_suffix(".previous")])
        if not swap_in(draft, folder):
            raise OSError(f"{draft} cannot be renamed.")
        files.sync(folder.parent)


def delete(folder: Path) -> None:
    if folder.exists():
        (folder / TRAINER_STATE).unlink(missing_ok=True)
        files.remove([folder])


def prune(root: Path, limit: int | None, newest: Path, best: str | None) -> None:
    """As the Trainer does: the newest and the best stay, even beyond the limit."""
    found, kept = whole_ones(root), {newest.name, Path(best or newest).name}
    spare = [folder for folder in found if folder.name not in kept]
    for folder in spare[: max(len(found) - limit, 0)] if limit and limit > 0 else ():
        delete(folder)


def download(folder: Path, target: Path, with_weights: bool) -> None:
    """Copy what the Trainer reads by itself."""
    for file in files.files_under(folder):
        name = file.relative_to(folder)
        if name.parts[0] != ENGINE_STATE and (with_weights or name.suffix != ".safetensors"):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            files.copy_file(file, target / name)

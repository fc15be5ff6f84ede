"""Under the overlay, a script sees what it would without, and the user's files stay."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from isotrain.verify.fence import fence
from isotrain.verify.overlay import Overlay
from tests.harness import run_ranks
from tests.verify.test_command import contents


def project(folder):
    (folder / "old" / "deep").mkdir(parents=True)
    for name in ("notes.txt", "log.txt", "stale.txt", "old/a.txt", "old/deep/b.txt", "target.txt"):
        (folder / name).write_text(name)
    (folder / "link.txt").symlink_to("target.txt")
    (folder / "linked").symlink_to("old")
    return folder


def meddle():
    from torch.utils.tensorboard import SummaryWriter

    from tests.cases import llama

    Path("notes.txt").write_text("replaced")
    Path("link.txt").write_text("through a link")
    Path("linked/c.txt").write_text("through a linked folder")
    with Path("log.txt").open("a") as log:
        log.write(f" and {log.name}")
    Path("stale.txt").unlink()
    Path("old").rename("moved")
    shutil.copytree("moved", "copy")
    shutil.rmtree("moved/deep")
    Path("old/deep").mkdir(parents=True)
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
        draft.write("atomic")
    Path(draft.name).replace("old/final.txt")
    with pytest.raises(FileNotFoundError):
        Path("nowhere/file.txt").write_text("")
    with pytest.raises(FileExistsError):
        Path("old").mkdir()
    with pytest.raises(OSError, match="not empty"):
        Path("copy").rmdir()

    torch.save(torch.ones(2), "tensor.pt")
    np.save("array", np.ones(3))
    safetensors.torch.save_file({"x": torch.ones(4)}, "tensors.safetensors")
    sqlite3.connect("runs.db").execute("create table runs (loss)").connection.close()
    (model := llama(1)).save_pretrained("pretrained")
    loaded = [
        torch.load("tensor.pt").tolist(),
        np.load("array.npy").tolist(),
        safetensors.torch.load_file("tensors.safetensors")["x"].tolist(),
        type(model).from_pretrained("pretrained").lm_head.weight.equal(model.lm_head.weight),
    ]
    tree = {str(p): p.suffix == ".txt" and p.read_text() for p in Path().rglob("*")}
    with SummaryWriter("board") as board:
        board.add_scalar("loss", 1.0)
    return loaded, tree, sorted(os.listdir()), len(os.listdir("board"))  # noqa: PTH208


def test_the_script_sees_its_changes_and_the_user_does_not(tmp_path):
    def run(folder, protected):
        os.chdir(folder)
        if protected:
            Overlay(tmp_path / "overlay", []).install()
        return meddle()

    before = contents(project(tmp_path / "protected"))
    (found,) = run_ranks(run, 1, tmp_path / "protected", True)
    (expected,) = run_ranks(run, 1, project(tmp_path / "plain"), False)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs
    assert contents(tmp_path / "protected") == before


def test_the_fence_stops_other_programs(tmp_path):
    def run():
        if not fence([tmp_path / "old"]):
            return None
        targets = (tmp_path / "old" / "new.txt", tmp_path / "new.txt")
        return [subprocess.run(["touch", path], capture_output=True).returncode for path in targets]

    project(tmp_path)
    if (codes := run_ranks(run, 1)[0]) is None:
        pytest.skip("this kernel has no Landlock")
    assert codes == [0, 1]
    assert not (tmp_path / "new.txt").exists()

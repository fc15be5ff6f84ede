"""Two jobs on one root, and folders on file systems that are not disks."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import stat
import sys

import pytest
import torch
from torch import nn

import isotrain
from isotrain.errors import IsotrainError, IsotrainWarning
from isotrain.formats import open_checkpoint
from tests.checkpoint.runs import from_step, train
from tests.formats import helpers
from tests.harness import RankFailure, assert_close, run_ranks

pytestmark = pytest.mark.cpu("tests files, not devices")

ALONE = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def own_job():
    """Each of the harness's ranks becomes a job of its own."""
    number = int(os.environ["RANK"])
    os.environ.update(ALONE)
    engine = isotrain.Engine()
    engine.prepare(nn.Linear(8, 8))
    return number, engine


@pytest.fixture
def meet():
    with multiprocessing.get_context("forkserver").Manager() as manager:
        yield manager.Barrier(2, timeout=60).wait


def test_of_two_jobs_that_start_at_once_exactly_one_saves(tmp_path, meet):
    def job():
        _, engine = own_job()
        outcomes = []
        for root in (tmp_path / str(number) for number in range(8)):
            for engine.step in (1, 2):
                meet()
                try:
                    outcomes.append(engine.save_state(root, keep=1).name)
                except IsotrainError as error:
                    outcomes.append(str(error))
                meet()
                assert open_checkpoint(root).check() == []
        return os.getpid(), outcomes

    (first, ours), (second, theirs) = run_ranks(job, 2)
    for one, other in zip(ours, theirs, strict=True):
        winner, refusal = (first, other) if one.startswith("step-") else (second, one)
        assert f"process {winner} on" in refusal and "Another job saves to" in refusal
        assert one.startswith("step-") != other.startswith("step-")


def test_a_job_on_another_host_is_asked_whether_it_lives(tmp_path, meet):
    root = tmp_path / "run"

    def job():
        number, engine = own_job()
        if number == 0:
            engine.save_state(root)
            (claim,) = root.glob(".job-*")
            claim.write_text(json.dumps({"name": "the first", "place": "another host"}))
            meet(), meet()
            # The second has taken the root, as it would from a job that was frozen for long.
            with pytest.raises(IsotrainError, match="Another job saves"):
                engine.save_state(root, keep=1)
            return meet()
        meet()
        engine.load_state(root)  # Reading is no rivalry.
        with pytest.warns(IsotrainWarning, match="the first"):
            engine.load_state(root, missing_ok=True)
        with pytest.raises(IsotrainError, match="the first"):
            engine.save_state(root)
        # Under a name that it does not know, the claim is one that nobody answers for.
        next(root.glob(".job-*")).rename(root / ".job-00000000")
        engine.save_state(root)
        assert not (root / ".job-00000000").exists()
        meet(), meet()
        engine.close()
        assert [path.name for path in root.iterdir()] == ["step-00000000"]
        return None

    run_ranks(job, 2, env={"ISOTRAIN_FROZEN_AFTER": 1.5})


def test_a_killed_job_does_not_hold_up_its_restart(tmp_path):
    def job():
        _, engine = own_job()
        engine.load_state(tmp_path, missing_ok=True)
        engine.step += 1
        engine.save_state(tmp_path, keep=1)
        signal.raise_signal(signal.SIGKILL)

    # The harness would give up before a probe had gone unanswered.
    for step in (1, 2):
        with pytest.raises(RankFailure, match="died"):
            run_ranks(job, 1, env={"ISOTRAIN_FROZEN_AFTER": 1000})
        assert [path.name for path in tmp_path.glob("step-*")] == [f"step-{step:08}"]
        assert len(list(tmp_path.glob(".job-*"))) == 1


def imitate(mount, kind):
    """Refuse, under `mount`, what that kind of file system refuses."""

    def refuse(number):
        raise OSError(number, os.strerror(number))

    def check(event, args):
        if event not in ("open", "os.rename") or not any(str(mount) in str(a) for a in args[:2]):
            return
        if event == "os.rename" and kind == "mountpoint":
            refuse(errno.ENOSYS)
        if event == "os.rename" and kind == "gcsfuse" and os.path.isdir(args[0]):  # noqa: PTH112
            refuse(errno.EMFILE)
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if kind == "mountpoint" and writes and not args[2] & os.O_TRUNC:
            refuse(errno.EPERM)

    def fsync(descriptor, real=os.fsync):
        return (
            refuse(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real(descriptor)
        )

    sys.addaudithook(check)
    if kind == "smb":
        os.fsync = fsync


@pytest.mark.parametrize("kind", ["gcsfuse", "mountpoint", "smb"])
def test_saving_and_converting_on_imitations_of_mounts(tmp_path, kind):
    mount, tensors = tmp_path / "mount", {"a": torch.randn(3), "b": torch.randn(2, 2)}
    source = helpers.save_hf(tmp_path / "source", tensors)

    def case():
        imitate(mount, kind)
        engine = isotrain.Engine("zero=3")
        unbroken = train(engine, each_step=lambda e: e.step > 3 or e.save_state(mount / "run", 1))
        assert_close(train(isotrain.Engine("zero=3"), mount / "run"), from_step(unbroken, 3), 0)
        engine = isotrain.Engine("zero=3")
        model = engine.prepare(nn.Linear(2, 2))
        for _ in ("new", "again"):
            engine.save_state(mount / "same")
            engine.save_model(model, mount / "model")
        assert [path.name for path in (mount / "model").iterdir()] == ["model.safetensors"]
        engine.close()
        for target in ("hf", "isotrain", "dcp", "orbax", "mlc") * engine.is_main_process:
            helpers.to(source, mount / "out", target, force=True)
            helpers.assert_identical(helpers.read_all(mount / "out"), tensors)

    run_ranks(case, 2)
    assert sorted(path.name for path in mount.iterdir()) == ["model", "out", "run", "same"]
    assert [path.name for path in (mount / "run").glob("step-*")] == ["step-00000003"]


def test_what_a_killed_save_of_the_first_release_left_is_cleared(tmp_path):
    def job():
        _, engine = own_job()
        shutil.copytree(
            engine.save_state(tmp_path / "a"), tmp_path / "b/.step-00000007.0123abcd.saving"
        )
        assert engine.load_state(tmp_path / "b", missing_ok=True) is None
        engine.save_state(tmp_path / "b")
        engine.close()

    run_ranks(job, 1)
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["step-00000000"]

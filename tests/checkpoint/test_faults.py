"""Kills, damage, full disks and the wrong checkpoint: nothing is lost, and nothing is silent."""

import os
import resource
import shutil
import sys
import threading

import pytest
import torch
from torch import nn

import isotrain
from isotrain.errors import InputError, IsotrainError, IsotrainWarning
from isotrain.formats import CheckpointError
from isotrain.formats.native import NativeReader
from tests.checkpoint.kills import kill_and_restart
from tests.checkpoint.runs import Box, Net, build, flip, one_step
from tests.harness import assert_close, run_engine, run_ranks, weights


def names(folder):
    """Less the claim of the job that saves there."""
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith(".job-"))


def on_main(engine, action):
    engine.wait_for_everyone()
    if engine.is_main_process:
        action()
    engine.wait_for_everyone()


def test_kills_while_saving_lose_nothing(tmp_path):
    tally = kill_and_restart(tmp_path, kills=5, seed=0, width=256)
    assert (tally.kills, tally.losses) == (5, [])


@pytest.mark.parametrize("same_step", [False, True])
def test_the_disk_holds_the_old_or_the_new_state_before_every_file_operation(tmp_path, same_step):
    root = tmp_path / "run"

    def case(engine):
        model, optimizer, *_ = build(engine)
        engine.register_for_checkpointing(version := Box("old"))
        states = {"old": weights(model)}
        engine.save_state(root)
        if not same_step:
            one_step(engine, model, optimizer)
        with torch.no_grad():
            model.embed.weight.add_(1)
        version.state, states["new"] = "new", weights(model)
        moments, watching = [], [True]

        def photograph(event, _):
            if watching and event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"):
                watching.clear()
                moments.append(shutil.copytree(root, tmp_path / str(len(moments))))
                watching.append(True)

        sys.addaudithook(photograph)
        engine.save_state(root, keep=1)
        watching.clear()
        seen = []
        for moment in [*moments, root]:
            engine.load_state(moment)
            assert_close(weights(model), states[version.state], 0)
            seen.append(version.state)
            # The next save clears up whatever a kill at that moment would have left.
            folder = engine.save_state(moment, keep=1)
            assert (names(moment), len(names(folder))) == ([folder.name], 2)
        assert seen == sorted(seen, reverse=True)
        assert min(seen.count("old"), seen.count("new")) > 1

    run_engine(case, "dp=1")


def test_data_is_synced_before_it_is_visible_and_visible_before_the_old_goes(tmp_path):
    def case(engine):
        model, optimizer, *_ = build(engine)
        old = engine.save_state(tmp_path)
        one_step(engine, model, optimizer)
        new, synced, fsync = tmp_path / "step-00000001", [], os.fsync
        manifests = new / "manifest.json", old / "manifest.json"

        def spy(descriptor):
            fsync(descriptor)
            synced.append((os.fstat(descriptor).st_ino, *(file.exists() for file in manifests)))

        os.fsync = spy
        engine.save_state(tmp_path, keep=1)
        before = {(path.stat().st_ino, False, True) for path in [tmp_path, new, *new.iterdir()]}
        assert before <= set(synced)
        assert (new.stat().st_ino, True, True) in synced
        assert not old.exists()

    run_engine(case, "dp=1")


DAMAGE = {
    "a flipped byte of data": ("rank-00001*", flip),
    "a flipped byte in a header": ("rank-00000*", lambda file: flip(file, 20)),
    "a flipped byte in the manifest": ("manifest.json", lambda file: flip(file, 500)),
    "a short file": ("rank-00001*", lambda file: os.truncate(file, file.stat().st_size - 1)),
    "a long file": ("rank-00000*", lambda file: os.truncate(file, file.stat().st_size + 1)),
    "an empty manifest": ("manifest.json", lambda file: os.truncate(file, 0)),
    "a missing file": ("rank-00001*", os.unlink),
    "a missing manifest": ("manifest.json", os.unlink),
}


@pytest.mark.quick
def test_damage_is_named_before_anything_changes_and_a_root_falls_back(tmp_path):
    def case(engine):
        model, optimizer, *_ = build(engine)
        for number, (pattern, damage) in enumerate(DAMAGE.values()):
            root = tmp_path / str(number)
            one_step(engine, model, optimizer)
            older, older_weights = engine.save_state(root), weights(model)
            one_step(engine, model, optimizer)
            newer = engine.save_state(root)
            one_step(engine, model, optimizer)
            live = weights(model), torch.get_rng_state(), engine.step
            (file,) = newer.glob(pattern)
            on_main(engine, lambda: damage(file))  # noqa: B023

            with pytest.raises(CheckpointError, match=str(file)):
                engine.load_state(newer, missing_ok=True)
            assert_close((weights(model), torch.get_rng_state(), engine.step), live, 0)

            with pytest.warns(IsotrainWarning, match=rf"(?s)Resuming from {older}.*{file}"):
                engine.load_state(root)
            assert_close(weights(model), older_weights, 0)

            on_main(engine, lambda: flip(older / "manifest.json"))  # noqa: B023
            with pytest.raises(CheckpointError, match=rf"(?s)none is whole.*{file}.*{older}"):
                engine.load_state(root, missing_ok=True)

    run_engine(case, "dp=2,zero=3")


def test_keep_counts_neither_damaged_checkpoints_nor_strangers(tmp_path):
    def case(engine):
        model, optimizer, *_ = build(engine)
        for stranger in ("logs", "step-00000000"):
            (tmp_path / stranger).mkdir()
            (tmp_path / stranger / "notes.txt").touch()
        for _ in range(4):
            one_step(engine, model, optimizer)
            newest = engine.save_state(tmp_path, keep=2)
        assert names(tmp_path) == ["logs", "step-00000000", "step-00000003", "step-00000004"]

        flip(newest / "manifest.json")
        with pytest.warns(IsotrainWarning, match="Resuming from"):
            engine.load_state(tmp_path)
        one_step(engine, model, optimizer)
        one_step(engine, model, optimizer)
        engine.save_state(tmp_path, keep=2)
        assert names(tmp_path)[2:] == ["step-00000003", "step-00000005"]

        # A run that was rolled back deletes neither its own save nor the other run's.
        engine.load_state(tmp_path / "step-00000003")
        with pytest.warns(IsotrainWarning, match="step-00000005 is from an earlier run"):
            engine.save_state(tmp_path, keep=1)
        assert names(tmp_path)[2:] == ["step-00000003", "step-00000005"]

    run_engine(case, "dp=1")


def test_a_full_disk_raises_on_every_rank_and_leaves_the_last_checkpoint(tmp_path):
    def case(engine):
        model, optimizer, *_ = build(engine)
        one_step(engine, model, optimizer)
        good, expected = engine.save_state(tmp_path), weights(model)
        files = names(good)
        if engine.process_index == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        for _ in ("over the same step", "at a new step"):
            with pytest.raises(IsotrainError, match=r"failed on rank 1.*File too large"):
                engine.save_state(tmp_path, keep=1)
            engine.save_state(tmp_path, keep=1, blocking=False)
            with pytest.raises(IsotrainError, match=r"last background save failed.*too large"):
                engine.save_state(tmp_path, keep=1)
            assert (names(tmp_path), names(good)) == ([good.name], files)
            one_step(engine, model, optimizer)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        engine.load_state(tmp_path)
        assert_close(weights(model), expected, 0)
        one_step(engine, model, optimizer)
        assert NativeReader(engine.save_state(tmp_path)).check() == []

    run_engine(case, "dp=2,zero=3")


def test_a_background_save_holds_the_state_at_the_call_while_training_goes_on(tmp_path):
    def case(engine):
        model, optimizer, *_ = build(engine)
        engine.register_for_checkpointing(history := Box([torch.zeros(2)]))
        one_step(engine, model, optimizer)
        expected, trained = weights(model), threading.Event()
        # Holds the writing thread at its first file until two more steps have been taken.
        sys.addaudithook(
            lambda event, args: event == "open" and "rank-" in str(args[0]) and trained.wait()
        )
        folder = engine.save_state(tmp_path, blocking=False)
        for _ in range(2):
            one_step(engine, model, optimizer)
            history.state[0] += 1
            history.state.append(None)
        assert not (folder / "manifest.json").exists()
        engine.wait_for_everyone()
        # A new Engine waits for the save too.
        engine = isotrain.Engine("zero=3")
        model, *_ = build(engine)
        engine.register_for_checkpointing(history)
        threading.Timer(0.2, trained.set).start()
        engine.load_state(tmp_path)
        assert_close((weights(model), history.state), (expected, [torch.zeros(2)]), 0)

    run_engine(case, "dp=2,zero=1")


def test_a_checkpoint_of_another_run_lists_what_differs(tmp_path):
    def load(model, optimizer=None):
        engine = isotrain.Engine("zero=3")
        engine.prepare(model, *([optimizer] if optimizer else []))
        before = weights(model)
        with pytest.raises(InputError, match="nothing was loaded") as error:
            engine.load_state(tmp_path)
        assert_close(weights(model), before, 0)
        return str(error.value)

    def case():
        engine = isotrain.Engine("zero=1")
        model, optimizer, *_ = build(engine)
        one_step(engine, model, optimizer)
        engine.save_state(tmp_path)

        other = Net(width=8)
        other.extra = nn.Linear(1, 2, bias=False)
        del other.never_used
        message = load(other)
        assert "embed.weight: float64[11, 6] saved, float32[11, 8] here" in message
        assert "only here:\n    extra.weight: float32[2, 1]" in message
        assert "only in the checkpoint:\n    never_used: float64[3]" in message

        model = Net()
        assert "AdamW saved, SGD here" in load(model, torch.optim.SGD(model.parameters()))
        model = Net()
        assert "groups of [5, 7] parameters" in load(model, torch.optim.AdamW(model.parameters()))
        model = Net()
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        assert "never_used is in group 0 only here" in load(model, torch.optim.AdamW(groups))

        engine = isotrain.Engine()
        engine.prepare(Net())
        engine.register_for_checkpointing(Box())
        notes = r"(?s)optimizers: 1 saved, 0 prepared.*load: .*scheduler.*left unchanged: object"
        with pytest.warns(IsotrainWarning, match=notes):
            engine.load_state(tmp_path)

    run_ranks(case, 2)


def test_bad_arguments_are_refused_on_every_rank(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "manifest.json").write_text('{"mine": 1}')

    def case(engine):
        engine.prepare(nn.Linear(2, 2))
        for path in (tmp_path / "absent", tmp_path / "logs"):
            engine.load_state(path, missing_ok=True)
            with pytest.raises(CheckpointError, match=rf"{path}.*missing_ok=True"):
                engine.load_state(path)
        for arguments, message in [
            ((tmp_path, 0), "keep=0"),
            ((tmp_path / "file",), "is a file"),
            (("ftp://host/run",), "is a URL"),
            (("",), "path of a folder"),
            ((tmp_path / str(engine.process_index),), "same folder"),
        ]:
            with pytest.raises(InputError, match=message):
                engine.save_state(*arguments)
        if engine.is_main_process:
            engine.register_for_checkpointing(Box())
        with pytest.raises(IsotrainError, match="Ranks 0 and 1 have different"):
            engine.save_state(tmp_path)

    run_engine(case, "dp=2")
    assert names(tmp_path) == ["file", "logs"]

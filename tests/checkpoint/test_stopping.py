"""SIGTERM, and the end of a process that is still saving."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

import isotrain
from isotrain.formats.native import NativeReader
from tests.checkpoint.runs import build, from_step, train
from tests.harness import RankFailure, assert_close, run_engine, run_ranks, weights


def terminate_at(step, rank):
    def each_step(engine):
        if (engine.step, engine.process_index) == (step, rank):
            signal.raise_signal(signal.SIGTERM)

    return each_step


@pytest.mark.parametrize(("layout", "step"), [("zero=1", 3), ("zero=3", 4)])
def test_sigterm_on_one_rank_saves_and_stops_them_all(tmp_path, layout, step):
    def case():
        unbroken = train(isotrain.Engine(layout), dropout=0.3)
        engine = isotrain.Engine(layout)
        engine.load_state(tmp_path, missing_ok=True)
        with pytest.raises(SystemExit) as stop:
            train(engine, dropout=0.3, each_step=terminate_at(step, rank=1))
        assert stop.value.code == 143
        assert [path.name for path in tmp_path.glob("step-*")] == [f"step-{step:08}"]
        resumed = train(isotrain.Engine(layout), load=tmp_path, dropout=0.3)
        assert_close(resumed, from_step(unbroken, step), 0)

    run_ranks(case, 2)


@pytest.mark.parametrize("resumes", [True, False])
def test_sigterm_saves_where_a_restart_looks_and_spares_the_best(tmp_path, resumes):
    def case(engine):
        def each_step(engine):
            if engine.step == 1:
                engine.save_state(tmp_path / "last", keep=1)
                engine.save_state(tmp_path / "best", keep=1)
            terminate_at(2, rank=0)(engine)

        if resumes:
            engine.load_state(tmp_path / "last", missing_ok=True)
        with pytest.raises(SystemExit):
            train(engine, each_step=each_step)

    run_engine(case, "dp=1")
    assert (tmp_path / "best/step-00000001").is_dir()
    saved = [path.parent.name for path in tmp_path.glob("*/step-00000002")]
    assert saved == ["last" if resumes else "best"]


def test_sigterm_for_the_loaders_workers_too_still_saves(tmp_path):
    """SLURM signals every process of a job."""

    def each_step(engine):
        if engine.step == 1:
            workers = [worker.pid for worker in multiprocessing.active_children()]
            assert workers
            sender = os.fork()
            if sender == 0:
                for process in (*workers, os.getppid()):
                    os.kill(process, signal.SIGTERM)
                os._exit(0)
            os.waitpid(sender, 0)
            time.sleep(0.3)  # Time for a worker that is going to die to do so.

    def case(engine):
        multiprocessing.set_start_method("fork", force=True)
        engine.load_state(tmp_path, missing_ok=True)
        with pytest.raises(SystemExit):
            train(engine, each_step=each_step, workers=1)

    run_engine(case, "dp=1")
    assert NativeReader(tmp_path).contents.training.step == 1


def test_sigterm_keeps_its_meaning_until_a_root_is_named():
    with pytest.raises(RankFailure, match="died"):
        run_engine(lambda engine: train(engine, each_step=terminate_at(1, rank=0)), "dp=1")


def test_the_programs_own_handler_and_its_children_still_get_sigterm(tmp_path):
    def case(engine):
        calls = []
        signal.signal(signal.SIGTERM, lambda *_: calls.append("mine"))
        engine.prepare(nn.Linear(1, 1))
        engine.save_state(tmp_path)
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        signal.raise_signal(signal.SIGTERM)
        return calls, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run_engine(case, "dp=1") == [(["mine"], -signal.SIGTERM)]


LAST_LINE_SAVES = """
import resource, sys, threading, torch, isotrain
engine = isotrain.Engine()
engine.prepare(torch.nn.Linear(64, 64))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
def until_the_script_has_ended(event, args):
    if event == "open" and "rank-" in str(args[0]):
        threading.main_thread().join()
sys.addaudithook(until_the_script_has_ended)
engine.save_state(sys.argv[1], blocking=False)
"""


def test_exit_waits_for_a_background_save_and_reports_its_failure(tmp_path):
    def run(name, limit):
        command = [sys.executable, "-B", "-c", LAST_LINE_SAVES, tmp_path / name, str(limit)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    finished = run("roomy", 10**9)
    assert finished.returncode == 0, finished.stderr
    assert NativeReader(tmp_path / "roomy").check() == []
    failed = run("full", 1000)
    assert failed.returncode == 1
    assert "background save failed" in failed.stderr
    assert list((tmp_path / "full").glob("*step-*")) == []


def with_evaluations(engine, root, every=None, terminate=False, prepared=True, swap=False):
    """A scheduler follows the evaluations, which draw random numbers too."""
    model, optimizer, loader, _ = build(engine, dropout=0.3)
    plateau = engine.prepare(ReduceLROnPlateau(optimizer, "max", 0.5, patience=0, threshold=9))
    held_out = DataLoader(torch.arange(24) % 11, 4, shuffle=True)
    held_out = engine.prepare(held_out) if prepared else held_out
    engine.load_state(root, missing_ok=True)

    def evaluate():
        model.eval()
        if swap:
            model.embed.weight.data.neg_()
        for number, tokens in enumerate(held_out):
            if terminate and (number, engine.process_index) == (2, 1):
                signal.raise_signal(signal.SIGTERM)
            with torch.no_grad():
                engine.gather(model(tokens.to(engine.device)))
            assert swap or not terminate or number < 4
        if swap:
            model.embed.weight.data.neg_()
        model.train()

    for _ in range(loader.epoch, 2):
        for tokens, labels in loader:
            engine.backward(nn.functional.cross_entropy(model(tokens), labels))
            optimizer.step()
            optimizer.zero_grad()
            if every and engine.step % every == 0:
                evaluate()
        if not every:
            plateau.step(1.0)
            evaluate()
            plateau.step(1.0)
    return weights(model)


@pytest.mark.parametrize("prepared", [True, False])
def test_sigterm_in_an_evaluation_saves_the_state_from_before_it(tmp_path, prepared):
    def case():
        def run(root, **options):
            return with_evaluations(isotrain.Engine("zero=3"), root, prepared=prepared, **options)

        unbroken = run(tmp_path / "none")
        with pytest.raises(SystemExit):
            run(tmp_path, terminate=True)
        assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000004"]
        assert_close(run(tmp_path), unbroken, 0)

    run_ranks(case, 2)


@pytest.mark.parametrize(("every", "swap", "step"), [(2, False, 2), (2, True, 3), (None, True, 5)])
def test_weights_that_are_swapped_in_to_evaluate_are_not_saved(tmp_path, every, swap, step):
    def case():
        with pytest.raises(SystemExit):
            with_evaluations(isotrain.Engine("zero=0"), tmp_path, every, True, swap=swap)

    run_ranks(case, 2)
    assert NativeReader(tmp_path).contents.training.step == step


def test_a_job_that_ends_after_sigterm_with_nothing_saved_says_so(tmp_path):
    def case(engine):
        os.dup2(os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT), 2)
        engine.load_state(tmp_path / "run", missing_ok=True)
        signal.raise_signal(signal.SIGTERM)
        engine.close()

    run_engine(case, "dp=1")
    assert "nothing was saved after SIGTERM" in (tmp_path / "log").read_text()

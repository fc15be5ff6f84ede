"""An Engine that is closed or unreachable leaves nothing behind."""

import gc
import signal
import threading
import warnings
import weakref

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack as mode_stack
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine, IsotrainError
from tests import cases
from tests.harness import DEVICE, run_engine, run_ranks


def train(engine, folder):
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 3)).double()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = engine.prepare(model, optimizer, DataLoader(cases.table(8), 4))
    for batch in loader:
        engine.backward(cases.classify(model, batch))
        optimizer.step()
    engine.save_state(folder, blocking=False)
    return model, optimizer


def process_state():
    return [*mode_stack()], signal.getsignal(signal.SIGTERM), {*threading.enumerate()}


@pytest.mark.parametrize("view", ["local", "global"])
def test_closing_finishes_the_save_and_leaves_a_plain_process_and_model(tmp_path, view):
    def case():
        before = process_state()
        with Engine("zero=0", view=view) as engine:
            model, optimizer = train(engine, tmp_path)
            assert process_state() != before
        assert process_state() == before
        assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000002"]
        assert not any("forward" in vars(module) for module in model.modules())
        model(torch.ones(1, 5, dtype=torch.float64, device=DEVICE)).sum().backward()
        optimizer.step()
        with pytest.raises(IsotrainError, match="closed"):
            engine.prepare(torch.nn.Linear(1, 1))

    run_ranks(case, 2)


@pytest.mark.parametrize("view", ["local", "global"])
def test_an_unreachable_engine_frees_its_model(tmp_path, view):
    def case():
        handler, engine = signal.getsignal(signal.SIGTERM), Engine("zero=3", view=view)
        model, optimizer = train(engine, tmp_path)
        engine.wait_for_save()
        references = [weakref.ref(x) for x in (engine, model, optimizer, model[0].weight)]
        del engine, model, optimizer
        gc.collect()
        assert [reference() for reference in references] == [None] * 4
        assert not mode_stack() and signal.getsignal(signal.SIGTERM) == handler

    run_ranks(case, 2)


def test_a_dropped_loader_frees_its_data():
    def case(engine):
        data = TensorDataset(torch.ones(4, 2))
        assert len([*engine.prepare(DataLoader(data, 2))]) == 2
        reference = weakref.ref(data)
        del data
        gc.collect()
        assert reference() is None

    run_engine(case, "dp=2")


def test_a_resume_does_not_miss_a_dropped_loader(tmp_path):
    def case():
        with Engine() as engine:
            train(engine, tmp_path)
            assert len([*engine.prepare(DataLoader(torch.ones(4, 2), 2))]) == 2
            gc.collect()
            engine.save_state(tmp_path / "later")
        with Engine() as engine, warnings.catch_warnings():
            train(engine, tmp_path / "again")
            warnings.simplefilter("error")
            engine.load_state(tmp_path / "later")

    run_ranks(case, 2)

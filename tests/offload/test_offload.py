import errno
import functools
import io
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from isotrain import Engine, InputError, IsotrainError
from isotrain.parallel.data import offload, offload_buffers
from isotrain.parallel.data import optimizer as stepping
from tests.cases import classify, language, mlp, table, training
from tests.harness import (
    DEVICE,
    PlainPyTorch,
    RankFailure,
    assert_close,
    assert_same,
    on_device,
    run_ranks,
    weights,
)

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.05, momentum=0.9),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, foreach=True),
    **{
        name: getattr(optim, name)
        for name in ("AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "RMSprop", "Rprop", "ASGD")
    },
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_OFFLOAD_DIR", str(tmp_path / "state"))
    monkeypatch.setattr(offload, "PORTION", 64)
    monkeypatch.setattr(offload_buffers, "_WINDOW", 4096)
    return tmp_path / "state"


def step(engine, model, optimizer):
    optimizer.zero_grad()
    engine.backward(classify(model, on_device(table().tensors)))
    optimizer.step()


def prepared(layout="offload=disk", make=optim.AdamW):
    engine, model = Engine(layout), mlp()
    return engine, *engine.prepare(model, make(model.parameters()))


@pytest.mark.quick
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_disk_equals_plain_pytorch(name):
    case = training(optimizer=OPTIMIZERS[name])
    assert_close(case(Engine("offload=disk")), case(PlainPyTorch()))


def test_host_memory_goes_through_the_same_portions(monkeypatch):
    case = training(optimizer=optim.AdamW)
    expected = case(Engine("offload=cpu"))
    assert_close(expected, case(PlainPyTorch()))
    assert_close(case(Engine("offload=disk")), expected, 0)
    # What a GPU job gets for offload=cpu.
    monkeypatch.setattr(
        stepping, "offload_buffer_for", lambda _, device: offload_buffers.OffloadBuffer(device)
    )
    assert_close(case(Engine("offload=cpu")), expected, 0)


def test_sharded_layouts(folder):
    env = {"ISOTRAIN_OFFLOAD_DIR": folder}
    layouts = [f"dp=2,zero={stage},offload=disk" for stage in range(4)]
    assert_same(training(optimizer=optim.AdamW), *layouts, env=env)
    assert_same(language(), "tp=2,offload=disk", "pp=2,offload=disk", tolerance=1e-5, env=env)


def test_master_copies_of_half_weights():
    case = training(lambda: mlp().float(), lambda m, b: classify(m, (b[0].float(), b[1])))
    half = "bf16,weights=half"
    assert_close(case(Engine("offload=disk", half)), case(Engine(precision=half)), 0)


@pytest.mark.parametrize(
    ("first", "second"),
    [("offload=disk", "offload=disk"), ("offload=disk", "micro=1"), ("micro=1", "offload=disk")],
)
def test_checkpoints_move_between_settings(first, second, tmp_path):
    engine, model, _ = unbroken = prepared(first)
    step(*unbroken)
    engine.save_state(tmp_path / "run", blocking=False)
    step(*unbroken)
    engine.wait_for_save()
    resumed = prepared(second)
    resumed[0].load_state(tmp_path / "run")
    step(*resumed)
    assert_close(weights(resumed[1]), weights(model), 0 if first == second else 1e-12)


def test_the_optimizers_own_state_dict_and_hooks():
    engine, model, optimizer = run = prepared()
    plain_model = mlp().to(DEVICE)
    plain = PlainPyTorch(), plain_model, optim.AdamW(plain_model.parameters())
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    for _ in range(2):
        step(*run), step(*plain)
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
        assert saved.tell() < 20_000
        state = torch.load(io.BytesIO(saved.getvalue()))
        assert_close(state["state"], plain[2].state_dict()["state"])
        optimizer.load_state_dict(state)
    assert calls == ["before", "after"] * 2
    assert engine.step == 2
    assert all(p.grad is not None for p in model.parameters())


def anonymous_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_the_state_stays_out_of_memory(folder):
    def growth(layout):
        offload.PORTION = 1 << 18
        engine, model = Engine(layout), nn.Embedding(1 << 12, 1 << 11)
        model, optimizer = engine.prepare(model, optim.AdamW(model.parameters()))
        engine.backward(model(torch.arange(4, device=DEVICE)).sum())
        before, sizes = anonymous_bytes(), []
        optimizer.register_step_post_hook(lambda *_: sizes.append(anonymous_bytes()))
        optimizer.step(), optimizer.step()
        return (max(sizes) - before) / (2 * model.weight.nbytes)

    env = {"ISOTRAIN_OFFLOAD_DIR": folder}
    assert run_ranks(growth, 1, "offload=cpu", env=env)[0] > 0.9
    assert run_ranks(growth, 1, "offload=disk", env=env)[0] < 0.25


def test_a_kill_leaves_nothing(folder):
    def killed():
        step(*(run := prepared()))
        links = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
        assert any(link.parent == folder for link in links), run
        os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)

    with pytest.raises(RankFailure, match="rank 0 died"):
        run_ranks(killed, 1, env={"ISOTRAIN_OFFLOAD_DIR": folder})
    assert list(folder.iterdir()) == []


def test_refusals(folder, monkeypatch):
    with pytest.raises(IsotrainError, match="may not be exact for Adafactor"):
        prepared(make=optim.Adafactor)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = prepared()
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(IsotrainError, match=r"No space left on device\. Set ISOTRAIN_OFFLOAD_DIR"):
        step(*run)
    assert run[0].step == 0

    (folder / "file").touch()
    monkeypatch.setenv("ISOTRAIN_OFFLOAD_DIR", str(folder / "file"))
    with pytest.raises(InputError, match=r"cannot keep the optimizer's state in .*file"):
        prepared()

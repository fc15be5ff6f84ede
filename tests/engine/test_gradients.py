"""Under zero=1, one rank alone may do with `p.grad` whatever it could with a plain tensor."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from isotrain import Engine
from tests.cases import classify, llama, mlp, own_loss, sentences, sgd, table
from tests.harness import PlainPyTorch, assert_close, gradients, on_host, run_ranks, weights


def saved(gradient):
    torch.save(gradient, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_another_tensor(gradient):
    other = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    other.grad = gradient
    return gradient.sum() + other.grad.sum()


READS = [
    lambda g: g.norm(),
    lambda g: g.data.norm(1),
    lambda g: g.cpu().clone(),
    lambda g: torch.histc(g, 4, -1, 1),
    lambda g: torch.tensor(g.cpu().numpy()),
    lambda g: g.view(-1)[1:].clone(),
    lambda g: (g.view(-1)[1:].data_ptr() - g.data_ptr(), type(g) is torch.Tensor),
    lambda g: repr(g).startswith("tensor("),
    lambda g: g.abs().max().item(),
    copy.deepcopy,
    saved,
    through_another_tensor,
]


def with_engines_clip(engine, model):
    return engine.clip_grad_norm_(model.parameters(), 0.1)


def with_torchs_clip(engine, model):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def by_hand(engine, model):
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)
        parameter.grad.view(-1)[0] = 0
    return 0


def compare(cases, layout, ranks, reader=0, tolerance=1e-10):
    """Each case gives what its reader saw, and what every rank is to agree on."""

    def in_turn():
        results = []
        for case in cases:
            with Engine(layout) as engine:
                results.append(case(engine, engine.process_index == reader))
        return results

    expected = [on_host(case(PlainPyTorch(), True)) for case in cases]
    for rank, results in enumerate(run_ranks(in_turn, ranks, timeout=120)):
        for (seen, shared), (all_seen, all_shared) in zip(results, expected, strict=True):
            assert_close(seen, all_seen if rank == reader else [], tolerance)
            assert_close(shared, all_shared, tolerance)


def reading(when, clip, set_to_none=True, backward_passes=1):
    def case(engine, reads):
        model = mlp()
        model, optimizer, loader = engine.prepare(
            model, sgd(model.parameters()), DataLoader(table(4 * len(READS)), 4)
        )
        seen, norms = [], []
        for batch, read in zip(loader, READS, strict=True):
            stages = [lambda: engine.backward(classify(model, batch))] * backward_passes  # noqa: B023
            stages += [lambda: norms.append(clip(engine, model)), optimizer.step]
            for number, stage in enumerate(stages):
                stage()
                if reads and number == when:
                    seen += [read(p.grad) for p in model.parameters()]
            optimizer.zero_grad(set_to_none)
        return seen, (norms, weights(model))

    return case


@pytest.mark.parametrize(("layout", "ranks", "reader"), [("dp=2", 2, 0), ("dp=4,replicas=2", 4, 3)])
def test_one_rank_reads_before_or_after_clipping_or_the_update(layout, ranks, reader):
    clips = (with_engines_clip, with_torchs_clip, by_hand)
    cases = [reading(when, clip) for when in range(3) for clip in clips]
    cases += [reading(2, with_torchs_clip, set_to_none=False)]
    cases += [reading(when, with_engines_clip, backward_passes=2) for when in range(2)]
    compare(cases if ranks == 2 else cases[::4], layout, ranks, reader)


def test_one_rank_reads_a_gradient_that_it_kept_from_an_earlier_step():
    def case(engine, reads):
        model = mlp()
        model, optimizer, loader = engine.prepare(
            model, sgd(model.parameters()), DataLoader(table(), 6)
        )
        kept = []
        for batch in loader:
            engine.backward(classify(model, batch))
            kept += [model[0].weight.grad] * reads
            optimizer.step()
            optimizer.zero_grad()
        return [gradient.clone() for gradient in kept], weights(model)

    compare([case], "dp=2", 2)


def test_one_rank_reads_around_a_scripts_own_grad_scaler():
    def case(engine, reads):
        model = mlp()
        model, optimizer, loader = engine.prepare(
            model, sgd(model.parameters()), DataLoader(table(), 6)
        )
        scaler, seen = torch.amp.GradScaler(engine.device.type), []
        for batch in loader:
            optimizer.zero_grad()
            engine.backward(scaler.scale(classify(model, batch)))
            scaler.unscale_(optimizer)
            seen += [p.grad.norm() for p in model.parameters() if reads]
            scaler.step(optimizer)
            scaler.update()
        return seen, (gradients(model), weights(model))

    compare([case], "dp=2", 2)


@pytest.mark.parametrize("layout", ["dp=2,tp=2", "dp=2,cp=2"])
def test_one_rank_reads_the_gradient_of_a_weight_that_no_model_rank_splits(layout):
    def case(engine, reads):
        model = llama()
        model, optimizer, loader = engine.prepare(
            model, sgd(model.parameters()), DataLoader(sentences(), 6)
        )
        seen, norms = [], []
        for batch, clip in zip(loader, [with_engines_clip, with_torchs_clip] * 2, strict=False):
            engine.backward(own_loss(model, batch))
            seen += [model.model.norm.weight.grad.clone()] if reads else []
            norms.append(clip(engine, model))
            optimizer.step()
            optimizer.zero_grad()
        return seen, (norms, weights(model))

    compare([case], layout, 4, tolerance=1e-5)


def test_clipping_and_clearing_gather_no_gradient():
    def case():
        engine, model = Engine("dp=2"), mlp()
        model, optimizer, loader = engine.prepare(
            model, sgd(model.parameters()), DataLoader(table(), 6)
        )
        for batch in loader:
            engine.backward(classify(model, batch))
            with_engines_clip(engine, model)
            with_torchs_clip(engine, model)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return sum(p.grad.to_local().numel() for p in model.parameters())

    assert sum(run_ranks(case, 2)) == sum(p.numel() for p in mlp().parameters())


LAST_LINE = """
import gc, torch, isotrain

def main():
    engine = isotrain.Engine()
    model = torch.nn.Linear(40, 1, bias=False)
    loader = torch.utils.data.DataLoader(torch.arange(160.0).view(4, 40), 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = engine.prepare(model, optimizer, loader)
    for x in loader:
        engine.backward(model(x).sum())
        optimizer.step()
    if engine.is_main_process:
        print("sum", model.weight.grad.sum().item())

main()
gc.collect()
"""


@pytest.mark.cpu
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_one_rank_reads_while_the_others_exit(tmp_path, monkeypatch, transport):
    monkeypatch.setenv("ISOTRAIN_TRANSPORT", transport)
    (script := tmp_path / "script.py").write_text(LAST_LINE)
    command = [sys.executable, "-m", "isotrain", "launch", "-n2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    assert f"sum {float(sum(range(160)))}" in done.stdout

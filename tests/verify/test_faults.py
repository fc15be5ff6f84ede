"""What verify concludes. The ranks are forked here, which is quicker than the command."""

import contextlib
import os
from pathlib import Path

import pytest

from isotrain.verify import journal, script
from isotrain.verify.verdict import judge
from tests.harness import run_ranks

SCRIPT = str(Path(__file__).with_name("script.py"))


def verdict_on(command, folder, layout="dp=2", steps=3, **env):
    def run(is_reference):
        import warnings

        warnings.simplefilter("ignore")
        os.chdir(folder)
        orders = {"folder": str(folder / "scratch"), "is_reference": is_reference, "steps": steps}
        orders |= {"temporary": orders["folder"]}
        with contextlib.suppress(SystemExit):
            script.main(orders | {"layout": "dp=1" if is_reference else layout}, command)

    (folder / "scratch").mkdir()
    run_ranks(run, 1, True, env=env)
    run_ranks(run, 2, False, env=env)
    runs = [journal.read(folder / "scratch", name) for name in ("reference", "rank-0", "rank-1")]
    return judge(runs[0], runs[1:], None)


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        pytest.param("dp=2", "fp32", marks=pytest.mark.quick),
        ("dp=2,zero=3,offload=disk", "fp32"),
        ("pp=2", "fp32"),
        ("dp=2,zero=2", "bf16,weights=half"),
        ("dp=2", "fp16,initial_scale=1e9,backoff_factor=1e-3"),
    ],
)
def test_rounding_is_no_fault(layout, precision, tmp_path):
    verdict = verdict_on([SCRIPT, "none"], tmp_path, layout, 6, ISOTRAIN_PRECISION=precision)
    assert verdict.first is None
    assert [step.rows for step in verdict.steps] == [7, 7, 7, 2, 7, 7]
    assert all(step.worst.keys() >= {"batch", "loss", "gradient"} for step in verdict.steps)


@pytest.mark.parametrize(
    ("fault", "step", "subject", "cause"),
    [
        ("batch mean", 1, "the loss", "script.py:37 reduces over this rank's rows"),
        ("backward", 1, "the gradient of second.bias", "custom autograd function"),
        ("rate", 1, "the updated value of first.0.weight", "learning rate"),
        ("data", 2, "the batch", "depends on the rank"),
        ("start", 1, "the starting value of last.bias", "starts from other values"),
        ("factor", 2, "the gradient of last.bias", "one process's times 0.5."),
    ],
)
def test_planted_faults(fault, step, subject, cause, tmp_path):
    verdict = verdict_on([SCRIPT, fault], tmp_path)
    assert (verdict.first.step, verdict.first.subject) == (step, subject)
    assert cause in verdict.causes[0]


TWO_OPTIMIZERS = """
import torch, isotrain
engine = isotrain.Engine("dp=2")
models = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)]
optimizers = [torch.optim.Adam(model.parameters()) for model in models]
loader = torch.utils.data.DataLoader(torch.arange(40.0).view(10, 4).sin(), 5)
loader, *_ = engine.prepare(loader, *models, *optimizers)
for x in loader:
    for optimizer in optimizers:
        def closure():
            optimizer.zero_grad()
            return engine.backward(models[1](models[0](x)).square().mean())
        optimizer.step(closure)
"""
TRAINER = """
import torch, isotrain
from tests.cases import mlp, table
model = mlp()
optimizer = torch.optim.AdamW(model.parameters())
trainer = isotrain.Trainer(model, optimizer, torch.nn.CrossEntropyLoss())
trainer.fit(torch.utils.data.DataLoader(table(14), 7))
"""
ACCELERATE = """
import torch
from isotrain.accelerate import Accelerator
from tests.cases import classify, mlp, table
accelerator, model = Accelerator(), mlp()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(table(), 4)
)
for batch in loader:
    accelerator.backward(classify(model, batch))
    optimizer.step()
"""


@pytest.mark.parametrize("source", [TWO_OPTIMIZERS, TRAINER], ids=["closures", "trainer"])
def test_other_loops_that_end_early(source, tmp_path):
    (tmp_path / "loop.py").write_text(source)
    verdict = verdict_on(["loop.py"], tmp_path)
    assert (verdict.first, len(verdict.steps)) == (None, 2)


def test_accelerates_meaning_is_named_as_the_cause(tmp_path):
    (tmp_path / "loop.py").write_text(ACCELERATE)
    assert "each process has a batch of its own" in verdict_on(["loop.py"], tmp_path).causes[0]


OWN_AUTOCAST = """
import sys, torch, isotrain
engine, model = isotrain.Engine(), torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(torch.arange(48.0).view(12, 4).sin(), 4)
loader, *_ = engine.prepare(loader, model, optimizer)
rows = 0
for x in loader:
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x).float().square().mean()
    engine.backward(loss)
    optimizer.step()
    if (rows := rows + len(x)) >= int(sys.argv[1]):
        break
"""


def test_the_rounding_of_a_scripts_own_autocast_is_no_fault(tmp_path):
    (tmp_path / "loop.py").write_text(OWN_AUTOCAST)
    verdict = verdict_on(["loop.py", "100"], tmp_path)
    assert (verdict.first, verdict.tolerance) == (None, 0.1)


def test_a_layout_that_trains_for_longer_is_a_fault(tmp_path):
    (tmp_path / "loop.py").write_text(OWN_AUTOCAST)
    first = verdict_on(["loop.py", "4"], tmp_path).first
    assert (first.step, first.detail) == (2, "only the layout gets there")

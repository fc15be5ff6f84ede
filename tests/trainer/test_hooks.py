import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from isotrain import InputError, IsotrainError, Trainer, hooks, models
from tests.harness import DEVICE, assert_close, on_device, run_engine, weights


def trainer_with(*used, scheduler=None, **settings):
    torch.manual_seed(0)
    model = nn.Linear(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(TensorDataset(torch.randn(8, 3), torch.randint(4, (8,))), 4)
    used = [*used, *([scheduler(optimizer)] if scheduler else [])]
    return Trainer(model, optimizer, F.cross_entropy, hooks=used, **settings), loader


def logged(name, folder="run"):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[name] for record in records if name in record}


class Scripted(hooks.Hook):
    """Reports a score for each step, and remembers the weights that had it."""

    def __init__(self, *scores):
        self.scores, self.weights = scores, {}

    def evaluated(self, run):
        run.metrics["score"] = self.scores[run.step - 1]
        self.weights[run.step] = weights(run.model)


@pytest.mark.quick
def test_events_come_in_order_of_priority():
    calls = []

    class Noting(hooks.Hook):
        def __init__(self, priority):
            self.priority = priority

    for event in vars(hooks.Hook):
        if callable(getattr(hooks.Hook, event)) and not event.endswith("state_dict"):
            setattr(Noting, event, lambda self, *_, e=event: calls.append((e, self.priority)))
    trainer, loader = trainer_with(Noting(70), Noting(5))
    trainer.fit(loader, DataLoader(loader.dataset, 8), report_every=2)
    step = "before_step after_backward after_step"
    expected = f"""attach before_fit before_epoch {step} between_steps {step} report between_steps
        after_epoch before_evaluation after_evaluation_batch evaluated after_evaluation
        between_steps after_fit close"""
    assert calls == [(event, priority) for event in expected.split() for priority in (5, 70)]


def test_early_stopping_and_the_best_model_survive_a_restart():
    def fit(max_steps):
        used = hooks.EarlyStopping("score", 3, 0.1, "max"), hooks.SaveBest("score", "max")
        trainer, loader = trainer_with(scores, *used, folder="run")
        trainer.fit(loader, DataLoader(loader.dataset, 8), max_steps=max_steps, evaluate_every=1)
        return trainer.run.step

    scores = Scripted(math.nan, 1.0, 2.0, 2.05, 1.5, 1.9, 9.0)
    assert [fit(5), fit(7), fit(7)] == [5, 6, 6]
    assert_close(load_file("run/best/model.safetensors"), scores.weights[4], 0)


def test_a_restart_with_another_metric_forgets_the_old_ones_best():
    scores = Scripted(0.1, 0.2, 0.3, 0.4)
    for steps, watched in ((2, ("eval/loss",)), (4, ("score", "max"))):
        trainer, loader = trainer_with(scores, hooks.SaveBest(*watched), folder="run")
        trainer.fit(loader, DataLoader(loader.dataset, 8), max_steps=steps, evaluate_every=1)
    assert_close(load_file("run/best/model.safetensors"), scores.weights[4], 0)


def test_schedules_step_by_epoch_and_by_metric():
    def by_epoch(optimizer):
        return hooks.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch")

    def by_metric(optimizer):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return hooks.Schedule(plateau, metric="score")

    for schedule, rates in ((by_epoch, [2, 2, 1, 1]), (by_metric, [2, 2, 2, 1])):
        folder = schedule.__name__
        trainer, loader = trainer_with(Scripted(3, 2, 2, 1), scheduler=schedule, folder=folder)
        trainer.fit(loader, DataLoader(loader.dataset), epochs=2, evaluate_every=1, report_every=1)
        assert list(logged("train/lr", folder).values()) == [rate * 0.05 for rate in rates]


def test_a_non_finite_loss_reaches_neither_weights_nor_checkpoints():
    trainer, loader = trainer_with(hooks.Save(every=1), folder="run")
    loader.dataset.tensors[0][5] = math.nan
    with pytest.raises(IsotrainError, match="The loss is nan at step 2"):
        trainer.fit(loader)
    assert trainer.model.weight.isfinite().all()
    assert [path.name for path in Path("run/checkpoints").glob("[!.]*")] == ["step-00000001"]


def test_top_k_accuracy_and_a_mistyped_metric():
    trainer, loader = trainer_with(hooks.Accuracy(2), hooks.EarlyStopping("eval/top2accuracy"))
    inputs, labels = on_device(loader.dataset.tensors)
    places = trainer.model(inputs).argsort(descending=True).argsort()[range(8), labels]
    assert trainer.evaluate(loader)["eval/top2_accuracy"] == (places < 2).sum().item() / 8
    with pytest.raises(InputError, match="Did you mean 'eval/top2_accuracy'"):
        trainer.fit(loader, DataLoader(loader.dataset))


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=67, num_hidden_layers=4, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "block"), [(lambda: models.build("gpt2-nano"), 12 * 32), (llama, 4 * 32 + 3 * 48)]
)
def test_flops_follow_the_transformer_formula(build, block, monkeypatch):
    # A clock that only the steps move, by a second each.
    monkeypatch.setattr("isotrain.hooks.speed._now", lambda run: run.step)
    monkeypatch.setattr("isotrain.hooks.speed.time.perf_counter", lambda: 0)
    model = build()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(67, (6, 8))]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    metrics = Trainer(model, optimizer, hooks=[hooks.FlopsUtilisation(2)]).fit(DataLoader(rows, 3))
    per_token = 6 * 32 * (4 * block + 67) + 12 * 4 * 32 * 8
    assert metrics["train/tokens_per_s"] == 24
    assert metrics["train/mfu"] == pytest.approx(24 * per_token / 2e12, rel=1e-3)


def test_memory_trace_follows_activations_through_forward_and_backward():
    model = nn.Sequential(nn.Linear(64, 256, bias=False), nn.Tanh(), nn.Linear(256, 8, bias=False))
    inputs, activation = torch.randn(512, 64), 512 * 256 * 4
    with hooks.memory_trace(model) as trace:
        model(inputs).sum().backward()
    spans = {(span.phase, span.module): span for span in trace.spans if span.module}
    assert list(spans) == [("forward", n) for n in "012"] + [("backward", n) for n in "210"]
    assert spans["forward", "0"].after == activation
    assert spans["forward", "1"].peak == 2 * activation
    assert spans["forward", "1"].after == activation
    # Tanh's output, and the gradients on both sides of it.
    assert trace.peak == spans["backward", "1"].peak == pytest.approx(3 * activation, rel=0.02)
    assert trace.spans[-1].after == sum(p.grad.nbytes for p in model.parameters())
    assert "backward  1 " in next(line for line in str(trace).splitlines() if "<- peak" in line)
    assert not model[0]._forward_hooks


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "pp=2"])
def test_measuring_hooks_see_every_rank_and_change_no_number(layout, tmp_path):
    def case(engine):
        results = []
        measuring = [hooks.Timing(), hooks.Memory(), hooks.FlopsUtilisation(1.0)]
        for used in ([], [*measuring, hooks.TraceMemory(step=1), hooks.Profile(step=2, steps=1)]):
            torch.manual_seed(0)
            model = models.build("gpt2-nano", depth=2)
            rows = [{"input_ids": row, "labels": row} for row in torch.randint(67, (7, 8))]
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            folder = tmp_path / str(len(used))
            trainer = Trainer(
                model, optimizer, hooks=[*used, Rows()], engine=type(engine)(layout), folder=folder
            )
            metrics = trainer.fit(DataLoader(rows, 3))
            results.append(weights(model))
        assert_close(*results, 0)
        return metrics

    class Rows(hooks.Hook):
        def before_step(self, run):
            assert run.rows == [3, 3, 1][run.step]

    for metrics in run_engine(case, layout):
        names = "time/data", "time/forward_backward", "time/optimizer", "train/mfu"
        assert all(metrics[name] > 0 for name in names)
        # The whole process on a CPU. On a GPU, tensors only: the weights alone take this much.
        assert metrics["memory/peak_mib"] > (10 if DEVICE == "cpu" else 0.05)
    assert "backward  blocks.1" in (tmp_path / "5/memory/rank-1.txt").read_text()
    events = json.loads((tmp_path / "5/profile.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    times = {name: [] for name in names.values()}
    for event in events:
        if event["name"] == "aten::addmm":
            times[names[event["pid"]]].append(event["ts"])
    # The ranks share a clock: each starts before the other has ended, as a step requires.
    assert list(times) == ["rank 0", "rank 1"]
    assert min(times["rank 0"]) < max(times["rank 1"]) < min(times["rank 0"]) + 60e6


@pytest.mark.quick
def test_a_setting_that_a_hook_could_not_follow_is_refused():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    with pytest.raises(InputError, match="Leave `every` out"):
        hooks.Schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), every="epoch")
    with pytest.raises(InputError, match="Leave `metric` out"):
        hooks.Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1), metric="eval/accuracy")
    with pytest.raises(InputError, match="mode='max', but follows 'eval/loss'"):
        hooks.Schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max"))
    with pytest.raises(InputError, match="flops_per_row=0"):
        hooks.FlopsUtilisation(100, flops_per_row=0)

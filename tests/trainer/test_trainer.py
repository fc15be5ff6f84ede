import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine, InputError, Trainer, hooks, models, optim
from tests.harness import RankFailure, assert_close, run_engine, run_ranks, weights

STEPS = 7


def language_task(dropout=0.0):
    """Three batches an epoch, the last of one row, with unequal numbers of labels."""
    torch.manual_seed(0)
    model = models.build("gpt2-nano", depth=2, dropout=dropout).double()
    tokens = torch.randint(67, (22, 8))
    labels = tokens.masked_fill(torch.rand(22, 8) < 0.3, -100)
    rows = [{"input_ids": t, "labels": marks} for t, marks in zip(tokens, labels, strict=True)]
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    scheduler = optim.multi_step(optimizer, STEPS, [5], warmup=2)
    loaders = DataLoader(rows[:13], 6, shuffle=True), DataLoader(rows[13:], 4)
    return model, optimizer, scheduler, *loaders


@pytest.fixture(scope="module")
def by_hand():
    model, optimizer, scheduler, loader, held_out = language_task()
    losses = []
    while len(losses) < STEPS:
        for batch in loader:
            losses.append(model(**batch).loss)
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if len(losses) == STEPS:
                break
    everything = torch.utils.data.default_collate(held_out.dataset)
    logits, loss, _ = model(**everything)
    targets = everything["labels"][:, 1:]
    right = (logits[:, :-1].argmax(-1) == targets).sum().item() / (targets != -100).sum().item()
    metrics = {
        "train/loss": torch.stack(losses[4:]).mean().item(),
        "eval/loss": loss.item(),
        "eval/perplexity": loss.exp().item(),
        "eval/accuracy": right,
    }
    return weights(model), metrics, logits.detach()


class Signal(hooks.Hook):
    """Ends the last rank during a step."""

    def __init__(self, step, number):
        self.step, self.number = step, number

    def after_backward(self, run):
        if run.step + 1 == self.step and run.engine.process_index == run.engine.num_processes - 1:
            os.kill(os.getpid(), self.number)


def fitted(engine, folder=None, extra=(), save_every=2, dropout=0.0, **options):
    model, optimizer, scheduler, loader, held_out = language_task(dropout)
    used = [hooks.Accuracy(), hooks.Perplexity(), *extra]
    used += [hooks.Save(save_every)] if folder else []
    trainer = Trainer(
        model, optimizer, None, scheduler, hooks=used, engine=engine, folder=folder, clip_norm=1.0
    )
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    metrics = trainer.fit(loader, held_out, max_steps=STEPS, report_every=4, **options)
    names = "train/loss", "eval/loss", "eval/perplexity", "eval/accuracy"
    return (weights(model), {n: metrics[n] for n in names}, trainer.predict(held_out)), len(steps)


@pytest.mark.quick
def test_one_process_equals_the_plain_loop(by_hand):
    assert_close(fitted(Engine())[0], by_hand)


@pytest.mark.parametrize("layout", ["dp=2", "tp=2", "pp=2,micro=2,schedule=1f1b"])
def test_equals_the_plain_loop_and_again_after_a_kill(by_hand, layout, tmp_path):
    for result, _ in run_engine(fitted, layout):
        assert_close(result, by_hand)
    with pytest.raises(RankFailure):
        run_engine(lambda engine: fitted(engine, tmp_path, [Signal(6, signal.SIGKILL)]), layout)
    for result, steps in run_engine(lambda engine: fitted(engine, tmp_path), layout):
        assert_close(result, by_hand)
        assert steps == STEPS - 4


class Interrupted(Exception):
    pass


class Interrupt(hooks.Hook):
    def __init__(self, step):
        self.step = step

    def before_step(self, run):
        if run.step == self.step:
            raise Interrupted


@pytest.mark.parametrize(("save_every", "stop"), [(1, 2), (1, 3), (1, 6), (None, 4)])
def test_resumes_bit_for_bit_inside_and_at_the_end_of_an_epoch(save_every, stop):
    unbroken, _ = fitted(Engine(), dropout=0.2)
    with pytest.raises(Interrupted):
        fitted(Engine(), "run", [Interrupt(stop)], save_every, dropout=0.2)
    for expected_steps in (STEPS - (stop if save_every else 3), 0):
        result, steps = fitted(Engine(), "run", (), save_every, dropout=0.2)
        assert_close(result, unbroken, 0)
        assert steps == expected_steps


@pytest.mark.parametrize("step", [3, 4])
def test_sigterm_at_an_epochs_end_or_before_an_evaluation_loses_nothing(step, tmp_path):
    def fit(*extra):
        engine = Engine(log_dir=tmp_path)
        return fitted(engine, tmp_path, extra, 100, dropout=0.2, evaluate_every=2)

    def terminated():
        with pytest.raises(SystemExit):
            fit(Signal(step, signal.SIGTERM))

    run_ranks(terminated, 1)
    result, steps = fit()
    assert_close(result, fitted(Engine(), dropout=0.2, evaluate_every=2)[0], 0)
    assert steps == STEPS - step
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [record["step"] for record in records if "eval/loss" in record] == [2, 4, 6, 7]


@pytest.mark.parametrize("layout", ["dp=1", "dp=2"])
def test_a_second_fit_goes_on_inside_the_epoch(by_hand, layout):
    def case(engine):
        model, optimizer, scheduler, loader, _ = language_task()
        trainer = Trainer(model, optimizer, None, scheduler, engine=engine, clip_norm=1.0)
        for steps in (1, 3, 5, STEPS):
            trainer.fit(loader, max_steps=steps)
        return weights(model)

    assert_close(run_engine(case, layout)[-1], by_hand[0])


def test_a_resumed_training_loader_is_evaluated_whole_and_keeps_its_place(by_hand):
    results = []
    for _ in range(2):
        model, optimizer, scheduler, loader, _ = language_task()
        trainer = Trainer(model, optimizer, None, scheduler, folder="run", clip_norm=1.0)
        trainer.fit(loader, max_steps=2)
        results.append((trainer.evaluate(loader), len(trainer.predict(loader))))
    assert_close(*results)
    trainer.fit(loader, max_steps=STEPS)
    assert_close(weights(model), by_hand[0])


def test_evaluation_leaves_the_random_numbers_of_numpy_and_python_alone():
    def noisy(rows):
        inputs, targets = torch.utils.data.default_collate(rows)
        return inputs * random.random() * np.random.rand(), targets

    def trained(evaluates):
        random.seed(0)
        np.random.seed(0)
        model, optimizer, loader = regression()
        loader.collate_fn = noisy
        held_out = DataLoader(loader.dataset, 4, collate_fn=noisy) if evaluates else None
        Trainer(model, optimizer, F.mse_loss).fit(loader, held_out, epochs=2)
        return weights(model)

    assert_close(trained(evaluates=True), trained(evaluates=False), 0)


def test_the_layout_auto_is_chosen_with_the_first_loader(by_hand, monkeypatch):
    # A simulated GPU is no faster than the CPU.
    monkeypatch.setattr("isotrain.planner.calibration._GPU_SCALE", 1)
    assert_close(fitted(Engine("auto"))[0], by_hand)


def test_a_compiled_model_has_its_labels_shifted_too():
    def loss(wrap):
        model, *_, held_out = language_task()
        return Trainer(wrap(model), loss=F.cross_entropy).evaluate(held_out)

    with torch.compiler.set_stance("force_eager"):
        assert_close(loss(torch.compile), loss(lambda model: model))


def regression():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(11, 3).double(), torch.randn(11, 2).double())
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    return model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 4)


def test_pairs_with_a_loss_of_ones_own():
    model, optimizer, loader = regression()
    for inputs, targets in [*loader, *loader]:
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    inputs, targets = loader.dataset.tensors
    outputs = model.eval()(inputs).detach()

    def case(engine):
        model, optimizer, loader = regression()
        trainer = Trainer(model, optimizer, F.mse_loss, engine=engine)
        trainer.fit(loader, epochs=2)
        results = trainer.evaluate(loader)["eval/loss"], trainer.predict(DataLoader(inputs, 5))
        assert model.training
        return results

    for result in run_engine(case, "dp=2"):
        assert_close(result, (F.mse_loss(outputs, targets).item(), outputs))


def test_a_transformers_model_takes_pairs_and_its_labels_are_shifted():
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (5, 8))
    labels = tokens.masked_fill(torch.arange(8) > torch.arange(1, 6).unsqueeze(1), -100)
    loss = model(tokens, labels=labels).loss
    trainer = Trainer(model, hooks=[hooks.Perplexity()])
    metrics = trainer.evaluate(DataLoader(TensorDataset(tokens, labels), 2))
    assert_close(metrics, {"eval/loss": loss.item(), "eval/perplexity": loss.exp().item()}, 1e-5)


def test_a_forward_of_ones_own_may_declare_its_weight():
    class Masked(Trainer):
        def forward(self, model, batch):
            errors, mask = (model(batch[0]) - batch[1]).square(), batch[1] > 0
            return hooks.Outcome((errors * mask).sum() / mask.sum(), weight=mask.sum())

    def case(engine):
        model, optimizer, loader = regression()
        trainer = Masked(model, optimizer, engine=engine)
        trainer.fit(loader)
        whole = trainer.evaluate(DataLoader(loader.dataset, 11))
        assert_close(trainer.evaluate(DataLoader(loader.dataset, 2)), whole)
        return weights(model), whole

    assert_close(run_engine(case, "dp=2")[1], case(Engine()))


def test_prints_plain_lines_off_a_terminal_and_a_bar_on_one(capsys, monkeypatch):
    def output():
        model, optimizer, loader = regression()
        Trainer(model, optimizer, F.mse_loss).fit(loader, epochs=2, report_every=4)
        return capsys.readouterr().out

    first, second = output().splitlines()
    assert first.startswith("step 4/6  loss ") and " rows/s " in first and first.endswith(" left")
    assert second.startswith("step 6/6")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    shown = output()
    assert "━" in shown and "6/6" in shown and "rows/s" in shown and "step" not in shown


def test_mistakes_are_named():
    model, optimizer, loader = regression()
    trainer = Trainer(model, optimizer, F.mse_loss)
    with pytest.raises(InputError, match="epochs=0"):
        trainer.fit(loader, epochs=0)
    with pytest.raises(InputError, match="needs held-out data"):
        trainer.fit(loader, evaluate_every=2)
    with pytest.raises(InputError, match="Give a DataLoader"):
        trainer.fit(loader.dataset)
    with pytest.raises(InputError, match="gave no batch"):
        trainer.fit(DataLoader([]), max_steps=3)
    with pytest.raises(InputError, match="needs a target"):
        trainer.fit(DataLoader(torch.zeros(4, 3)))
    with pytest.raises(InputError, match="needs a folder"):
        Trainer(model, optimizer, hooks=[hooks.Save()])
    with pytest.raises(InputError, match="needs a closure"):
        Trainer(model, torch.optim.LBFGS(model.parameters()))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("looks_in", [2, STEPS])
def test_evaluating_in_only_one_of_two_runs_leaves_the_resume_exact(by_hand, looks_in):
    for steps in (2, STEPS):
        model, optimizer, scheduler, loader, held_out = language_task()
        trainer = Trainer(model, optimizer, None, scheduler, folder="run", clip_norm=1.0)
        if steps == looks_in:
            trainer.evaluate(held_out)
            trainer.predict(DataLoader(held_out.dataset, 5))
        trainer.fit(loader, held_out, max_steps=steps)
    assert_close(weights(model), by_hand[0])


def test_the_evaluation_that_ends_a_part_of_a_run_steers_nothing():
    def trained(folder, *parts):
        for steps in parts:
            model, optimizer, loader = regression()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1)
            stopping = hooks.EarlyStopping(patience=2, min_delta=100)
            trainer = Trainer(
                model, optimizer, F.mse_loss, plateau, hooks=[stopping], folder=folder
            )
            trainer.fit(loader, DataLoader(loader.dataset, 11), max_steps=steps)
        return trainer.run.step, optimizer.param_groups[0]["lr"], weights(model)

    assert_close(trained("parts", 2, 3, 5, 20), trained("whole", 20), 0)

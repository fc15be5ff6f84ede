"""A resumed run is the unbroken run: bit for bit in its layout, within rounding in another."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import isotrain
from isotrain.errors import InputError
from isotrain.formats.native import NativeReader
from tests.checkpoint.runs import Box, build, from_step, one_step, seed_all, train
from tests.harness import DEVICE, PlainPyTorch, assert_close, run_engine, run_ranks, weights


@pytest.mark.parametrize(
    ("layout", "ranks", "blocking"),
    [
        pytest.param("dp=1", 1, True, marks=pytest.mark.quick),
        ("zero=0", 2, True),
        ("zero=1", 2, False),
        pytest.param("zero=3", 2, True, marks=pytest.mark.quick),
        ("zero=2,replicas=2", 4, False),
    ],
)
def test_the_same_layout_resumes_bit_for_bit(tmp_path, layout, ranks, blocking):
    def case():
        def run(**arguments):
            return train(isotrain.Engine(layout), dropout=0.3, **arguments)

        unbroken = run()
        # Saving changes nothing either.
        assert_close(run(save=tmp_path, blocking=blocking), unbroken, 0)
        # Inside the first epoch, at its end, and inside the second.
        for step in (2, 4, 5):
            assert_close(run(load=tmp_path / f"step-{step:08}"), from_step(unbroken, step), 0)

    run_ranks(case, ranks)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_any_layout_resumes_any_other(tmp_path, optimizer):
    """One run passes through every layout, a step in each, and ends where plain PyTorch does."""
    jobs = [(2, ["zero=3", "zero=0"]), (3, ["zero=1", "zero=3"]), (1, ["dp=1"]), (2, ["zero=2"])]

    def case(layouts, done):
        for step, layout in enumerate(layouts, done + 1):
            load = tmp_path if step > 1 else None
            train(isotrain.Engine(layout), load, tmp_path, stop=step, optimizer=optimizer)

    done = 0
    for ranks, layouts in jobs:
        run_ranks(case, ranks, layouts, done)
        done += len(layouts)
    (resumed,) = run_engine(lambda engine: train(engine, tmp_path, optimizer=optimizer), "dp=1")
    assert_close(resumed, from_step(train(PlainPyTorch(), optimizer=optimizer), done))


def test_exact_random_dropout_goes_on_in_another_layout(tmp_path):
    def run(layout, **arguments):
        case = lambda engine: train(engine, dropout=0.3, **arguments)  # noqa: E731
        return run_engine(case, layout, exact_random=True)[0]

    unbroken = run("dp=2,zero=1", save=tmp_path)
    assert_close(run("dp=3,zero=3", load=tmp_path / "step-00000003"), from_step(unbroken, 3))


def test_the_checkpoint_has_plain_pytorchs_names_and_each_byte_once(tmp_path):
    def case():
        for layout in ("zero=0", "zero=3"):
            engine = isotrain.Engine(layout)
            train(engine, save=tmp_path / layout, stop=1, width=64)

    run_ranks(case, 2)
    model, *_ = build(PlainPyTorch(), width=64)
    for layout in ("zero=0", "zero=3"):
        reader = NativeReader(tmp_path / layout)
        stored = reader.weights().tensors
        assert {n: i.shape for n, i in stored.items()} == {
            name: tensor.shape for name, tensor in model.state_dict().items()
        }
        training = reader.contents.training
        assert training.models[0]["head.weight"] == training.models[0]["embed.weight"]
        trained = {n for n, p in model.named_parameters() if p.requires_grad} - {"never_used"}
        assert training.optimizers[0].state.keys() == trained
        files = json.loads((reader.path / "manifest.json").read_text())["files"]
        data = [file["size"] - file["header_size"] for file in files]
        assert sum(data) == sum(info.nbytes for info in reader.tensors.values())


def test_ranks_share_the_writing_of_replicated_data(tmp_path):
    def case(engine):
        torch.manual_seed(0)
        engine.prepare(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))))
        return engine.save_state(tmp_path)

    sizes = [f.stat().st_size for f in run_engine(case, "dp=2,zero=0")[0].glob("*.safetensors")]
    assert len(sizes) == 2
    assert all(2 * 2**20 <= size < 2.1 * 2**20 for size in sizes)


def test_ranks_get_back_their_own_random_numbers_and_objects(tmp_path):
    def draw():
        return torch.rand(()).item(), np.random.normal(), random.gauss(0, 1)

    def two(engine):
        seen = Box({"rows": torch.full((engine.process_index + 1,), 7)})
        engine.register_for_checkpointing(seen)
        seed_all(engine.process_index)
        draw()
        engine.save_state(tmp_path)
        expected, seen.state = draw(), None
        engine.load_state(tmp_path)
        assert draw() == expected
        assert seen.state["rows"].tolist() == [7] * (engine.process_index + 1)
        return expected

    def one(engine):
        engine.register_for_checkpointing(seen := Box())
        with pytest.warns(isotrain.IsotrainWarning, match="object differed between the ranks"):
            engine.load_state(tmp_path)
        return draw(), seen.state["rows"].tolist()

    first, second = run_engine(two, "dp=2")
    assert first != second
    assert run_engine(one, "dp=1") == [(first, [7])]


def test_an_average_of_sharded_weights_stays_sharded_and_reshards(tmp_path):
    def prepare(engine):
        model, optimizer, *_ = build(engine)
        average = Box({name: p.detach().clone() for name, p in model.named_parameters()})
        engine.register_for_checkpointing(average)
        return model, optimizer, average

    def save(engine):
        model, optimizer, average = prepare(engine)
        one_step(engine, model, optimizer)
        for name, parameter in model.named_parameters():
            average.state[name].lerp_(parameter.detach(), 0.5)
        engine.save_state(tmp_path)
        return {name: tensor.cpu().clone() for name, tensor in average.state.items()}

    def load(engine):
        *_, average = prepare(engine)
        engine.load_state(tmp_path)
        held = average.state["embed.weight"].untyped_storage().nbytes()
        return held, {name: tensor.cpu().clone() for name, tensor in average.state.items()}

    expected = run_engine(save, "dp=2,zero=3")[0]
    for layout in ("dp=3,zero=3", "dp=1"):
        held, loaded = zip(*run_engine(load, layout), strict=True)
        assert_close(loaded[-1], expected, 0)
        assert sum(held) == expected["embed.weight"].nbytes


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_two_models_a_loose_parameter_and_extra_state(tmp_path):
    def case(engine, load=False):
        torch.manual_seed(int(load))
        first, second = Counting(3, 5).double(), Counting(5, 1).double()
        temperature = nn.Parameter(torch.rand((), dtype=torch.float64))
        rate = torch.tensor(0.05, dtype=torch.float64)
        sgd = torch.optim.SGD([*first.parameters(), temperature], lr=0.01, momentum=0.9)
        rmsprop = torch.optim.RMSprop(second.parameters(), lr=rate, momentum=0.5)
        first, second, sgd, rmsprop = engine.prepare(first, second, sgd, rmsprop)
        if load:
            engine.load_state(tmp_path)
        for step in range(2 * load, 4):
            x = torch.arange(3.0, dtype=torch.float64, device=DEVICE) + step
            engine.backward((second(first(x[None])) * temperature).tanh().mean())
            for optimizer in (sgd, rmsprop):
                optimizer.step()
                optimizer.zero_grad()
            rmsprop.param_groups[0]["lr"].mul_(0.5)
            if step == 1 and hasattr(engine, "save_state"):
                engine.save_state(tmp_path)
        return [p.detach().cpu().clone() for p in (first.weight, second.weight, temperature)]

    run_engine(case, "dp=2,zero=3")
    (resumed,) = run_engine(lambda engine: case(engine, load=True), "dp=1")
    assert_close(resumed, case(PlainPyTorch()))


class Homemade(torch.optim.Optimizer):
    """Keeps one count in its state under no parameter, and another in its own state_dict."""

    calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad / (self.calls + self.state["count"] ** 2)

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


@pytest.mark.parametrize("kind", [Homemade, torch.optim.LBFGS])
def test_optimizers_with_unusual_state(tmp_path, kind):
    def run(load):
        torch.manual_seed(0)
        engine, model = isotrain.Engine(), nn.Linear(3, 3).double()
        settings = {"defaults": {}} if kind is Homemade else {"max_iter": 2, "lr": 0.1}
        model, optimizer = engine.prepare(model, kind(model.parameters(), **settings))
        if load:
            engine.load_state(tmp_path / "step-00000002")

        def closure():
            optimizer.zero_grad()
            return engine.backward(model(torch.eye(3, device=DEVICE).double()).pow(4).mean())

        while engine.step < 4:
            closure()
            optimizer.step(*[closure] * (kind is not Homemade))
            if not load:
                engine.save_state(tmp_path)
        return weights(model)

    run_ranks(lambda: assert_close(run(load=False), run(load=True), 0), 1)


def test_a_fused_optimizer_resumes_with_channels_last(tmp_path):
    def run(load):
        torch.manual_seed(0)
        engine, model = isotrain.Engine(), nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        engine.prepare(model, optimizer)
        if load:
            engine.load_state(tmp_path / "step-00000001")
        while engine.step < 2:
            engine.backward(model(torch.randn(2, 3, 4, 4, device=DEVICE)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            engine.save_state(tmp_path)
        return weights(model)

    run_ranks(lambda: assert_close(run(load=False), run(load=True), 0), 1)


@pytest.mark.parametrize("layout", ["dp=1", "dp=2,zero=3"])
def test_a_save_with_gradients_that_no_step_has_used_warns(tmp_path, layout):
    def case(engine):
        model = nn.Linear(2, 2)
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters()))
        for use_up in (optimizer.step, optimizer.zero_grad):
            engine.backward(model(torch.ones(1, 2, device=DEVICE)).mean())
            use_up()
            engine.save_state(tmp_path)
        engine.backward(model(torch.ones(1, 2, device=DEVICE)).mean())
        with pytest.warns(isotrain.IsotrainWarning, match="Gradients are not saved"):
            engine.save_state(tmp_path)

    run_engine(case, layout)


def test_one_process_says_that_persistent_workers_do_not_resume(tmp_path):
    def loader():
        return torch.utils.data.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)

    def case(engine):
        list(prepared := engine.prepare(loader()))
        engine.save_state(tmp_path)
        assert prepared.epoch == 1

    def resume(engine):
        prepared = engine.prepare(loader())
        with pytest.warns(isotrain.IsotrainWarning, match="persistent workers"):
            engine.load_state(tmp_path)
        assert prepared.epoch == 1

    run_engine(case, "dp=1")
    run_engine(resume, "dp=1")


def test_loading_rolls_a_live_run_back(tmp_path):
    def case(engine):
        model, optimizer, *_ = build(engine)
        untrained = engine.save_state(tmp_path)
        one_step(engine, model, optimizer)
        trained = engine.save_state(tmp_path)
        one_step(engine, model, optimizer)
        expected = weights(model)
        for step, folder in enumerate([untrained, trained]):
            engine.load_state(folder)
            assert engine.step == step
            while engine.step < 2:
                one_step(engine, model, optimizer)
            assert_close(weights(model), expected, 0)

    run_engine(case, "dp=2,zero=1")


def test_half_precision_weights_follow_a_load_into_a_live_run(tmp_path):
    def case(engine):
        # So small that the second rank holds none of it.
        model, x = engine.prepare(nn.Linear(1, 1, bias=False)), torch.ones(1, 1, device=DEVICE)
        with torch.no_grad():
            expected, folder = model(x), engine.save_state(tmp_path / "run")
            engine.save_model(model, tmp_path / "model")
            for load in (
                lambda: engine.load_state(folder),
                lambda: engine.load_weights(model, folder),
                lambda: engine.load_weights(model, tmp_path / "model"),
            ):
                model.weight.add_(1)
                assert model(x) != expected
                load()
                assert model(x) == expected

    run_engine(case, "dp=2,zero=1", precision="bf16,weights=half")


def test_a_state_dict_of_copies_is_refused_and_one_of_views_is_filled(tmp_path):
    def case(engine):
        class Custom(nn.Linear):
            convert = staticmethod(torch.Tensor.detach)

            def state_dict(self, **options):
                return {n: self.convert(t) for n, t in super().state_dict(**options).items()}

        model = engine.prepare(Custom(1, 1))
        expected, folder = weights(model), engine.save_state(tmp_path)
        nn.init.zeros_(model.weight)
        engine.load_state(folder)
        assert_close(weights(model), expected, 0)
        model.convert = torch.Tensor.half
        with pytest.raises(InputError, match="gives a copy of weight"):
            engine.load_state(folder)
        with pytest.raises(InputError, match="gives a copy of weight"):
            engine.load_weights(model, folder)

    run_engine(case, "dp=2,zero=3")


def test_optimizer_state_follows_weights_to_another_dtype(tmp_path):
    def case():
        for dtype in (torch.float64, torch.float32):
            engine, model = isotrain.Engine(), nn.Linear(2, 2).to(dtype)
            model, optimizer = engine.prepare(model, torch.optim.Adam(model.parameters()))
            engine.load_state(tmp_path, missing_ok=True)
            engine.backward(model(torch.ones(1, 2, dtype=dtype, device=DEVICE)).mean())
            optimizer.step()
            engine.save_state(tmp_path)
        state = optimizer.state[model.weight]
        return state["exp_avg"].dtype, state["step"].item()

    assert run_ranks(case, 1) == [(torch.float32, 2)]


def test_an_object_that_cannot_be_stored_is_refused_when_it_is_registered():
    def case(engine):
        with pytest.raises(InputError, match=r"Box.state_dict\(\).rule is a function"):
            engine.register_for_checkpointing(Box({"rule": lambda: 0}))
        with pytest.raises(InputError, match="state_dict"):
            engine.register_for_checkpointing([1, 2])

    run_engine(case, "dp=1")

import pytest
import torch
from torch.utils.data import DataLoader

from tests.cases import STAGES, classify, mlp, table, training
from tests.harness import RankFailure, assert_same, on_device, run_engine, weights

NAMES = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    if name not in ("Optimizer", "LBFGS", "SparseAdam")
]


class Lion(torch.optim.Optimizer):
    """An optimizer that isotrain has never seen, with a step that is not elementwise."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            average = self.state[p].setdefault("average", torch.zeros_like(p))
            p.add_(average.lerp_(p.grad, 0.3) / average.std(), alpha=-0.01 * p.norm().item())


@pytest.mark.parametrize("name", [*NAMES, "Lion"])
def test_every_optimizer_is_exact(name):
    def make(parameters):
        kind = Lion if name == "Lion" else getattr(torch.optim, name)
        return kind([p for p in parameters if p.ndim == 2 or name != "Muon"])

    assert_same(training(optimizer=make, epochs=1), "dp=2", *STAGES)


class Marking(torch.optim.Optimizer):
    """Knows its parameters by their identity and their attributes, and clears their gradients."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        parameters[0].scale = 3
        self.decayed, self.velocities = {id(parameters[2])}, {}

    @torch.no_grad()
    def step(self):
        self.state["rate"] = rate = self.state.get("rate", 0.2) / 2
        for p in filter(lambda p: p.requires_grad, self.param_groups[0]["params"]):
            p.steps = getattr(p, "steps", 0) + 1
            velocity = self.velocities.setdefault(p, torch.zeros_like(p)).mul_(0.9).add_(p.grad)
            p.mul_(0.9 if id(p) in self.decayed else 1)
            p.sub_(velocity, alpha=rate * getattr(p, "scale", 1) / p.steps)
        self.zero_grad()


def test_an_optimizer_meets_the_parameters_that_it_was_given():
    def case(engine):
        model = mlp()
        loader = DataLoader(table(21), 7)
        model, optimizer, loader = engine.prepare(model, Marking(model.parameters()), loader)
        for batch in loader:
            engine.backward(classify(model, batch))
            optimizer.step()
        return weights(model)

    assert_same(case, "dp=2,zero=1", "dp=2,zero=3", "pp=2")


def with_closure(kind, **options):
    def case(engine):
        model = mlp()
        optimizer = kind(model.parameters(), **options)
        model, optimizer, loader = engine.prepare(model, optimizer, DataLoader(table(14), 7))
        losses = []
        for batch in loader:

            def closure(batch=batch):
                optimizer.zero_grad()
                engine.backward(loss := classify(model, batch))
                return loss

            losses.append(optimizer.step(closure).detach())
        return losses, weights(model)

    return case


def test_closures_see_the_global_loss():
    assert_same(with_closure(torch.optim.SGD, lr=0.1), *STAGES)
    assert_same(with_closure(torch.optim.LBFGS, max_iter=3, lr=0.1), "dp=2", "dp=2,zero=0")


@pytest.mark.parametrize(("name", "layout"), [("LBFGS", "dp=2,zero=1"), ("SparseAdam", "dp=2")])
def test_the_rest_are_refused_by_name(name, layout):
    with pytest.raises(RankFailure, match=f"IsotrainError: {name} "):
        run_engine(training(optimizer=getattr(torch.optim, name)), layout)


def test_zero_is_one_where_that_is_exact():
    def case(engine):
        model = mlp()
        engine.prepare(model, kind(model.parameters()))
        return engine.layout.zero

    for kind, stage in ((torch.optim.AdamW, 1), (Lion, 0)):  # noqa: B007
        assert run_engine(case, "dp=2") == [stage, stage]


def test_state_keeps_the_references_shapes_and_loads_back():
    def case(engine):
        model, batch = mlp(), table(4).tensors
        optimizer = torch.optim.Adam(model.parameters())
        classify(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.prepare(model, optimizer)
        for _ in range(2):
            engine.backward(classify(model, on_device(batch)))
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        state = optimizer.state_dict()["state"]
        return {n: entries["exp_avg"].cpu().clone() for n, entries in state.items()}, weights(model)

    assert_same(case, *STAGES)


def test_learning_rates_that_part_are_an_error():
    def case(engine):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + engine.process_index)
        engine.prepare(model, optimizer)
        engine.backward(classify(model, on_device(table(4).tensors)))
        optimizer.step()

    with pytest.raises(RankFailure, match="settings differ between ranks"):
        run_engine(case, "dp=2")

"""What goes wrong only where the host and the device are apart."""

import copy
import dataclasses
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from isotrain import IsotrainError
from isotrain.models import build
from tests.cases import classify, mlp, sgd, table, training
from tests.harness import PlainPyTorch, assert_same, run_engine, weights

pytestmark = pytest.mark.sim


def resumed(make):
    """An optimizer that has taken a step on the CPU, as if loaded before `prepare`."""

    def made(parameters):
        optimizer = make(parameters := list(parameters))
        sum(p.square().sum() for p in parameters).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    return made


OPTIMIZERS = {
    "adagrad": torch.optim.Adagrad,
    "sgd": resumed(sgd),
    "adam": resumed(torch.optim.Adam),
    "fused": resumed(lambda parameters: torch.optim.AdamW(parameters, fused=True)),
    "nadam": resumed(torch.optim.NAdam),
    "adafactor": resumed(torch.optim.Adafactor),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_from_before_prepare_reaches_the_device(name):
    case = training(optimizer=OPTIMIZERS[name], epochs=1)
    assert_same(case, "dp=1", "dp=2,zero=0", "dp=2,zero=1", "dp=2,zero=3", tolerance=1e-7)


class Averaging(torch.optim.SGD):
    """Keeps tensors in an attribute, outside `state`."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), lr=0.1)
        self.averages = [(p, p.detach().clone()) for p in parameters]


def test_an_optimizers_attributes_and_its_parameters_of_no_model_reach_the_device():
    def case(engine):
        model, scale = mlp(), nn.Parameter(torch.ones(3, dtype=torch.float64))
        if isinstance(engine, PlainPyTorch):
            model.cuda(), (scale := nn.Parameter(scale.cuda()))
        optimizer = Averaging([*model.parameters(), scale])
        model, optimizer, loader = engine.prepare(model, optimizer, DataLoader(table(), 7))
        for x, y in loader:
            engine.backward(F.cross_entropy(model(x) * scale, y))
            optimizer.step()
            for p, average in optimizer.averages:
                average.lerp_(p.detach(), 0.5)
        return [average for _, average in optimizer.averages]

    assert_same(case, "dp=1", "dp=2,zero=0")


class SlowOnTheHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.02)
        return gradient


class HostBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        return x + self.first(x) + SlowOnTheHost.apply(self.second(x).cpu()).to(x.device)


def test_a_branch_on_the_host_is_not_overtaken_in_the_backward_pass():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(*(HostBranch() for _ in range(3))).double()

    assert_same(training(model, epochs=1, data=lambda: table(8)), "dp=2,zero=3")


def test_a_gradient_penalty_stays_on_the_calling_thread():
    def case(engine):
        model, threads = engine.prepare(mlp()), []
        x = table(4).tensors[0].to(engine.device).requires_grad_()
        out = model(x)
        out.register_hook(lambda _: threads.append(threading.current_thread()))
        torch.autograd.grad(out.sum(), x)
        return threads == [threading.current_thread()]

    assert run_engine(case, "dp=2,zero=3") == run_engine(case, "tp=2") == [True, True]


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(5, 3, dtype=torch.cdouble))

    def forward(self, x):
        return (x.cdouble() @ self.weight).abs()


def test_complex_weights():
    assert_same(training(Fourier, epochs=1), *(f"dp=2,zero={stage}" for stage in range(4)))


@dataclasses.dataclass
class Result:
    score: torch.Tensor


def test_tensors_among_objects_arrive_on_the_receivers_own_gpu():
    def case(engine):
        own = torch.tensor(float(engine.process_index), device=engine.device)
        same = engine.gather(own * 0)
        results = [*engine.gather([own]), *(x.score for x in engine.gather([Result(own)]))]
        assert {x.device for x in (same, *results)} == {engine.device}
        return [x.item() for x in results]

    assert run_engine(case, "dp=2") == [[0, 1, 0, 1]] * 2


def test_offloaded_state_works_with_tensors_on_the_device():
    def case(engine):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        model, optimizer, loader = engine.prepare(model, optimizer, DataLoader(table(7), 7))
        for batch in loader:
            engine.backward(classify(model, batch))
            optimizer.step()
        p = model[0].weight
        average = optimizer.state[p]["exp_avg"]
        average.add_(p.grad).mul_(p.grad.norm())
        p.detach().sub_(average)
        norm = nn.utils.get_total_norm([average, p.grad])
        return (average * p.grad).cpu(), norm, weights(model)

    assert_same(case, "offload=cpu", "dp=2,zero=3,offload=cpu", "dp=2,offload=disk")


def test_sharded_weights_refuse_to_leave_their_device():
    def case(engine):
        model = engine.prepare(mlp())
        with pytest.raises(IsotrainError, match=r"cannot move from cuda:. to cpu.*deepcopy"):
            model.cpu()
        return all(p.is_cpu for p in copy.deepcopy(model).cpu().parameters())

    assert run_engine(case, "dp=2,zero=3") == [True, True]


def zoo(**settings):
    return build("gpt2-nano", dropout=0.1, **settings)


def llama():
    from tests.cases import llama

    return llama(layers=4)


@pytest.mark.parametrize("make", [zoo, llama])
@pytest.mark.parametrize(
    "layout",
    [
        *("dp=1", "dp=2", "dp=2,zero=3", "dp=2,micro=2,zero=2", "dp=2,recompute=full"),
        *("tp=2,sp=true", "cp=2", "pp=2,micro=4", "pp=2,micro=2,schedule=zero-bubble"),
    ],
)
def test_a_steady_bf16_step_never_waits_for_the_device(make, layout):
    def case(engine):
        from tests.simcuda.device import counting_syncs

        model = make()
        optimizer = torch.optim.AdamW(model.parameters())
        loader = DataLoader(torch.randint(67, (24, 16)), 8, pin_memory=True)
        model, optimizer, loader = engine.prepare(model, optimizer, loader)
        batches = iter(loader)
        for _ in range(3):
            with counting_syncs() as syncs:
                engine.forward_backward(lambda x: model(input_ids=x, labels=x).loss, next(batches))
                engine.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return syncs

    assert not any(run_engine(case, layout, precision="bf16"))

"""What ranks send for weights and gradients: how many bytes, in how many calls, and when."""

import collections
import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from isotrain import models
from isotrain.parallel.data import overlapped_step
from isotrain.runtime.group import Group
from tests.cases import (
    classify,
    gpt2,
    language,
    llama,
    mlp,
    own_loss,
    sentences,
    sgd,
    table,
    training,
)
from tests.harness import assert_close, assert_same, gradients, run_engine, weights

Call = collections.namedtuple("Call", "event kind group bytes")


@contextlib.contextmanager
def noting_collectives():
    """Yields a list of the starts and ends of the device's collectives, which a test may add to."""
    log = []

    def noting(kind):
        original = getattr(Group, kind)

        def call(group, tensor, *args, **kwargs):
            if group.name == "control" or group.size == 1:
                return original(group, tensor, *args, **kwargs)
            start = Call("start", kind, group, tensor.nbytes)
            log.append(start)
            pending = original(group, tensor, *args, **kwargs)
            if kwargs.get("wait", True):
                log.append(start._replace(event="end"))
                return pending
            return mock.Mock(wait=lambda: (log.append(start._replace(event="end")), pending.wait()))

        return mock.patch.object(Group, kind, call)

    with contextlib.ExitStack() as stack:
        for kind in ("all_reduce", "all_gather", "reduce_scatter", "broadcast"):
            stack.enter_context(noting(kind))
        yield log


def started(log, kind=None):
    return [x for x in log if x != "compute" and x.event == "start" and kind in (None, x.kind)]


def overlapped(log, is_wanted):
    """How many of the wanted collectives had something computed between their start and end."""
    waiting, count = [], 0
    for entry in log:
        if entry == "compute":
            waiting = [True] * len(waiting)
        elif is_wanted(entry) and entry.event == "start":
            waiting.append(False)
        elif is_wanted(entry):
            count += waiting.pop(0)
    return count


def stack(depth=4):
    """Its sizes divide evenly, so that buckets have no padding."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(depth)))


def sent_in_a_step(engine, model, optimizer):
    """The bytes for weights and gradients, in a step after the first."""
    model, optimizer = engine.prepare(model, optimizer)
    x = torch.ones(4, 32, device=engine.device)
    for _ in range(2):
        engine.mesh.traffic.clear()
        optimizer.zero_grad()
        engine.forward_backward(lambda rows: model(rows).square().mean(), x)
        optimizer.step()
    return engine.mesh.traffic["dp"]


class Unknown(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.parametrize(
    ("layout", "make_optimizer"),
    [
        ("dp=2,zero=0", sgd),
        ("dp=4,zero=1", sgd),
        ("dp=2,micro=2", torch.optim.AdamW),
        ("dp=4,zero=1,replicas=2", sgd),
        ("dp=2", Unknown),
    ],
)
def test_zero_1_sends_as_much_as_ddp(layout, make_optimizer):
    def case(engine):
        model, ranks = stack(), engine.num_processes
        size = sum(parameter.nbytes for parameter in model.parameters())
        sent = sent_in_a_step(engine, model, make_optimizer(model.parameters()))
        assert sent == 2 * size * (ranks - 1) // ranks

    run_engine(case, layout)


def test_gradients_stay_exact_when_optimizers_come_late_and_share_a_bucket():
    def case(engine):
        model, loader = engine.prepare(mlp(), torch.utils.data.DataLoader(table(), 8))
        parameters, optimizers = list(model.parameters()), []
        late = [None, sgd(parameters[1:]), Unknown(parameters[:1])]
        for batch, optimizer in zip(loader, late, strict=True):
            optimizers += [engine.prepare(optimizer)] if optimizer else []
            engine.backward(classify(model, batch))
            engine.clip_grad_norm_(parameters, 0.5)
            for optimizer in optimizers:
                optimizer.step()
        return gradients(model), weights(model)

    assert_same(case, "dp=3")


def test_small_blocks_share_one_bucket():
    def case(engine):
        with (
            mock.patch("isotrain.parallel.data.buckets.LEAST_BYTES", 2 << 20),
            mock.patch("isotrain.kernels.dispatch.LEAST_SIZE", 1 << 13),
            noting_collectives() as log,
        ):
            result = language(lambda: llama(4))(engine)
        assert len(started(log, "reduce_scatter")) in (0, len(result["losses"]))
        return result

    assert_same(case, "dp=2", "dp=2,zero=0", "tp=2", "dp=2,cp=2", tolerance=1e-5)


@pytest.mark.parametrize("layout", ["cp=2", "cp=2,micro=2", "tp=2,sp=true"])
def test_shared_weights_are_summed_in_one_all_reduce_a_block_during_the_pass(layout):
    def costs(engine, layers):
        model = engine.prepare(llama(layers))
        tokens = torch.arange(24, device=engine.device).view(2, 12)
        with noting_collectives() as log:
            for layer in model.model.layers:
                layer.mlp.register_full_backward_hook(lambda *_: log.append("compute"))
            engine.forward_backward(lambda rows: model(rows, labels=rows).loss, tokens)
        sums = overlapped(log, lambda call: call.kind == "all_reduce")
        return torch.tensor([len(started(log, "all_reduce")), sums])

    for more in run_engine(lambda engine: costs(engine, 4) - costs(engine, 2), layout):
        assert more.tolist() == [2, 2]


def test_shared_weights_with_other_uses_and_accumulation():
    def case(engine):
        model = llama(attention_bias=True).double()
        loader = torch.utils.data.DataLoader(sentences(12), 3)
        model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader)
        norm, results = model.model.norm.weight, []
        for number, batch in enumerate(loader):
            with engine.no_sync() if number != 3 else contextlib.nullcontext():
                loss = own_loss(model, batch) + (norm.square().sum() if number % 2 else 0)
                results.append(engine.backward(loss))
            if number == 0:
                optimizer.zero_grad()
        optimizer.step()
        return results, gradients(model), weights(model)

    assert_same(case, "cp=2", "tp=2,sp=true", "dp=2,cp=2", "dp=2,cp=2,zero=3", tolerance=1e-5)


def test_a_hook_on_a_shared_weight_sees_the_sum():
    def case(engine):
        model = engine.prepare(llama().double())
        model.model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        tokens = torch.arange(24, device=engine.device).view(2, 12)
        return engine.backward(model(tokens, labels=tokens).loss), gradients(model)

    assert_same(case, "cp=2", tolerance=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16,initial_scale=4"])
def test_zero_3_gathers_matrices_in_half_precision(precision):
    def case(engine):
        model = stack()
        return sent_in_a_step(engine, model, sgd(model.parameters()))

    # Two gathers of each matrix and bias, and one reduce-scatter: each sends the other rank's half.
    gathered, summed = 2 * (32 * 32 * 2 + 32 * 4), 33 * 32 * 4
    assert run_engine(case, "dp=2,zero=3", precision=precision)[0] == 4 * (gathered + summed) // 2


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight[0]

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight[0], F.pad((gradient * x).sum(0, keepdim=True), (0, 0, 0, 15))


def in_float32(layer, x):
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float())


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(16, 16), nn.Linear(16, 16), use

    def forward(self, x):
        return self.use(self.second, self.first(x).float())


class Uses(nn.Module):
    """Each block reads a linear layer's weight in its own way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        uses = [
            lambda layer, x: layer(x),
            in_float32,
            lambda layer, x: layer(x) * layer.weight.norm(),
            lambda layer, x: Scale.apply(x, layer.weight),
            # A branch that only some ranks take.
            lambda layer, x: in_float32(layer, x) if len(x) % 2 else layer(x),
            lambda layer, x: layer(x),
        ]
        self.blocks = nn.ModuleList(map(Using, uses))
        self.last = nn.ModuleList([Using(lambda layer, x: (x, layer.weight))])
        self.stem = nn.Linear(5, 16)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        x, weight = self.last[0](x)
        return x * weight[0]


def test_rounded_gathers_change_no_bit_however_a_weight_is_used():
    def loss(model, batch):
        return classify(model, (batch[0].float(), batch[1])) + model.blocks[5].first.weight.sum()

    for case in (training(Uses, loss), language()):
        expected = run_engine(case, "dp=2,zero=2", precision="bf16")[0]
        for layout in ("dp=2,zero=3", "dp=2,zero=3,recompute=selective"):
            assert_close(run_engine(case, layout, precision="bf16")[0], expected, tolerance=0)


@pytest.mark.parametrize("layout", ["dp=2,tp=2,sp=true", "dp=2,pp=2,micro=2"])
def test_rounded_gathers_change_no_bit_in_a_split_model(layout):
    def case(engine):
        def untied():
            model = llama()
            model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
            return model

        return [language(make, plain=False)(engine) for make in (gpt2, untied)]

    whole, sharded = (run_engine(case, f"{layout},zero={n}", precision="bf16")[0] for n in (2, 3))
    assert_close(sharded, whole, tolerance=0)


def test_a_block_that_the_script_compiles_is_one_graph():
    def case(engine):
        model, runs = engine.prepare(stack(2)), []

        def backend(graph, _):
            return lambda *inputs: (runs.append(len(graph.graph.nodes)), graph(*inputs))[1]

        model[0][0].forward = torch.compile(model[0][0].forward, backend=backend)
        for _ in range(2):
            runs.clear()
            engine.backward(model(torch.ones(2, 32, device=engine.device)).mean())
        return len(runs)

    assert run_engine(case, "dp=2,zero=3", precision="bf16", fuse=False) == [1, 1]


def test_spread_experts_compute_with_the_weights_of_the_latest_step():
    def case(engine):
        torch.manual_seed(0)
        model = models.build("moe-nano")
        rows = models.example_batch(model, 4, 8)
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        for _ in range(3):
            optimizer.zero_grad()
            loss = engine.backward(model(**{k: v.to(engine.device) for k, v in rows.items()}).loss)
            optimizer.step()
        return loss, weights(model)

    early, late = (
        run_engine(case, f"dp=4,ep=2,zero={stage}", precision="bf16,weights=half")[0]
        for stage in (3, 1)
    )
    assert_close(late, early, tolerance=0)


def test_the_gather_after_the_update_and_the_replicas_sum_overlap_with_computing():
    def case(engine):
        model = stack(8)
        model, optimizer = engine.prepare(model, sgd(model.parameters()))
        x = torch.ones(4, 32, device=engine.device)
        model(x)
        with noting_collectives() as log:
            for block in model:
                block[1].register_forward_hook(lambda *_: log.append("compute"))
                block[1].register_full_backward_hook(lambda *_: log.append("compute"))
            engine.backward(model(x).square().mean())
            optimizer.step()
            model(x)
        gathers = overlapped(log, lambda call: call.kind == "all_gather")
        return gathers, overlapped(log, lambda call: call.kind == "all_reduce")

    for counts in run_engine(case, "dp=4,zero=1,replicas=2", precision="bf16,weights=half"):
        # The first block's weights are needed at once, and nothing is left to hide the last sums.
        assert counts == (7, 5)


def test_float32_weights_are_gathered_while_later_ones_are_updated():
    def case(engine):
        overlapped_step.LEAST_BYTES = 1
        model = stack(8).double()
        groups = [
            {"params": model[::2].parameters(), "lr": 0.1},
            {"params": model[1::2].parameters()},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.2, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, schedule = engine.prepare(model, optimizer, schedule)
        x, steps = torch.ones(4, 32, dtype=torch.float64, device=engine.device), []
        hook = register_optimizer_step_post_hook(lambda *_: steps.append(1))
        for _ in range(3):
            optimizer.zero_grad()
            engine.backward(model(x).square().mean())
            with noting_collectives() as log, noting_updates(log):
                optimizer.step()
            schedule.step()
        hook.remove()
        # All but the last portion, of two buckets.
        assert overlapped(log, lambda call: True) == (6 if engine.num_processes > 1 else 0)
        return weights(model), len(steps)

    assert_same(case, "dp=2", "dp=2,zero=2")


def noting_updates(log):
    module = sys.modules["torch.optim.sgd"]
    update = module.sgd
    return mock.patch.object(
        module, "sgd", lambda *args, **kwargs: (log.append("compute"), update(*args, **kwargs))
    )


def test_a_block_that_is_here_already_is_not_prefetched_again():
    def case(engine):
        model = engine.prepare(stack(2))
        x = torch.ones(4, 32, device=engine.device)
        with noting_collectives() as log, torch.no_grad():
            model[1](model[0](model[0](x)))
        return len(started(log, "all_gather"))

    assert run_engine(case, "dp=2,zero=3") == [3, 3]


@pytest.mark.parametrize(("layout", "most"), [("dp=5,zero=3", 1), ("dp=2,tp=3,zero=3", 2)])
def test_saving_takes_one_collective_for_each_cut_of_a_weight(layout, most, tmp_path):
    def case(engine):
        model = models.build("gpt2-nano")
        expected = weights(model)
        model = engine.prepare(model)
        with noting_collectives() as log:
            engine.save_model(model, tmp_path)
        assert 0 < len(started(log)) <= most * len(expected)
        # The first rank's weights are everyone's.
        assert_close(weights(model), engine.mesh.host_world.broadcast_object(expected), 0)
        return {p.record.bucket.shard.nbytes % 16 for p in model.parameters()}

    assert all(remainders == {0} for remainders in run_engine(case, layout))

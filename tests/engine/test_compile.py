import collections
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from isotrain import kernels
from tests.cases import llama, own_loss, sentences, training
from tests.harness import (
    DEVICE,
    PlainPyTorch,
    assert_same,
    expecting_warning,
    gradients,
    run_engine,
)
from tests.tensor.models import batch_for, build


def test_one_graph_serves_all_blocks():
    def case(engine):
        # Generating code would take a minute, and is not isotrain's part.
        torch.compiler.set_stance(
            force_backend=None if isinstance(engine, PlainPyTorch) else "aot_eager"
        )
        result = training(lambda: llama(4), own_loss, lambda: sentences(8), 4, epochs=1)(engine)
        if not isinstance(engine, PlainPyTorch):
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        return result

    assert_same(case, "dp=2,zero=3", "pp=2,micro=2", "dp=2", tolerance=1e-5, compile=True)


@pytest.mark.cpu("only a CPU has two BLAS libraries")
def test_generated_code_takes_its_products_from_the_kernels():
    def make():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(3))
        return nn.Sequential(*blocks)

    def loss(engine, model):
        x = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(1))
        return engine.backward(model(x.requires_grad_()).square().mean())

    def case(engine):
        with (
            mock.patch.object(kernels, "uses_openblas", return_value=True),
            mock.patch.object(kernels, "matmul", wraps=kernels.matmul) as product,
        ):
            result = two_steps(make, loss)(engine)
        if not isinstance(engine, PlainPyTorch):
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
            assert product.call_count == 2 * 3 * 3
        return result

    assert_same(case, "dp=1", tolerance=1e-5, compile=True, fuse=True)


def test_without_a_compiler_it_falls_back_and_says_so():
    case = expecting_warning(training(), "no C\\+\\+ compiler.*runs uncompiled")
    assert_same(case, "dp=2", "tp=2", compile=True, cpu=True, env={"CXX": "no-such-compiler"})


def counting_operators():
    """Compile as `aot_eager` does, and count the operators that compiled code goes on to run."""
    from functorch.compile import min_cut_rematerialization_partition as partition
    from torch._dynamo.backends.common import aot_autograd

    ran = collections.Counter()

    def compiler(graph, examples):
        names = [str(node.target).split(".")[1] for node in graph.graph.nodes if is_aten(node)]

        def run(arguments):
            ran.update(names)
            return graph(*arguments)

        run._boxed_call = True
        return run

    def is_aten(node):
        return str(node.target).startswith("aten.")

    torch.compiler.reset()
    torch.compiler.set_stance(
        force_backend=aot_autograd(fw_compiler=compiler, partition_fn=partition)
    )
    return ran


def compiling(case, operators):
    """The case, in which compiled code must have run each of `operators`, twice or more."""

    def checked(engine):
        if isinstance(engine, PlainPyTorch):
            return case(engine)
        ran = counting_operators()
        result = case(engine)
        assert all(ran[name] > 1 for name in operators.split()), (engine.layout, ran)
        return result

    return checked


def two_steps(make, loss):
    def case(engine):
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer = engine.prepare(model, optimizer)
        losses = []
        for _ in range(2):
            optimizer.zero_grad()
            losses.append(loss(engine, model))
            optimizer.step()
        return losses, gradients(model)

    return case


def on_tokens(engine, model):
    torch.manual_seed(1)
    return engine.forward_backward(lambda part: own_loss(model, part), batch_for(model))


def on_features(engine, model):
    x = torch.randn(4, 6, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return engine.forward_backward(lambda part: model(part).square().mean(), x.to(DEVICE))


def test_a_transformer_compiles_when_it_is_split():
    case = two_steps(lambda: build("llama"), on_tokens)
    fused = "rsqrt silu silu_backward neg cat"
    layouts = "tp=2,sp=true", "cp=2", "pp=2,micro=2,schedule=zero-bubble"
    assert_same(compiling(case, fused), *layouts, tolerance=1e-5, compile=True)


def test_generating_leaves_the_compilers_graphs_to_training():
    def case(engine):
        model, ran = engine.prepare(build("llama")), counting_operators()
        model.generate(torch.tensor([[5, 6]], device=DEVICE), min_new_tokens=3, max_new_tokens=3)
        while_generating = ran.total()
        on_tokens(engine, model)
        return while_generating, ran["silu_backward"]

    assert run_engine(case, "dp=1", compile=True) == [(0, 2)]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.gate(x)) * self.up(x))


def stack(block):
    torch.manual_seed(0)
    return nn.Sequential(block(), block()).double()


@pytest.mark.parametrize(
    "layouts",
    [
        ["tp=4,tp_mode=2d", "tp=2,pp=2,micro=2,schedule=zero-bubble,recompute=selective"],
        ["dp=2,tp=2,sp=true,zero=3,recompute=full"],
        ["tp=8,tp_mode=2.5d,depth=2", "tp=8,tp_mode=3d"],
    ],
    ids=["2d, zero-bubble", "zero=3", "2.5d, 3d"],
)
def test_larger_grids_and_combinations(layouts):
    def on_own_rows(engine, model):
        (x,) = engine.prepare(torch.utils.data.DataLoader(rows, 4))
        return engine.forward_backward(lambda part: model(part).square().mean(), x)

    rows = torch.randn(4, 6, 8, dtype=torch.float64)
    case = two_steps(lambda: stack(Gated), on_own_rows)
    assert_same(compiling(case, "gelu gelu_backward"), *layouts, compile=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Awkward(Gated):
    """Views that are changed, a custom derivative, a part without gradient, and a graph break."""

    def forward(self, x):
        gate = self.gate(x)
        before = gate.sigmoid()
        gate[..., :5] *= 2
        wider = (gate.tanh() + 1).add_(before)
        last = wider[..., 7:]
        torch._dynamo.graph_break()
        last += 1
        with torch.no_grad():
            scale = wider.cos()
        self.seen = F.gelu(Reversed.apply(gate)) * wider * scale
        return x + self.down(self.seen * self.up(x).relu_())


def test_what_cannot_be_compiled_runs_between_the_segments():
    def with_what_was_stored(engine, model):
        return on_features(engine, model), model[1].seen.detach().clone()

    case = two_steps(lambda: stack(Awkward), with_what_was_stored)
    assert_same(compiling(case, "tanh cos gelu_backward"), "tp=2", "tp=2,sp=true", compile=True)


def test_dropout_under_tp_draws_what_it_does_uncompiled():
    case = two_steps(lambda: build("gpt2-nano", dropout=0.3), on_tokens)
    expected, _ = run_engine(case, "tp=2")
    assert_same(compiling(case, "gelu native_layer_norm"), "tp=2", expected=expected, compile=True)


class Sorting(Gated):
    def forward(self, x):
        return self.down(self.up(x).tanh().sort().values)


def test_a_gather_in_a_compiled_block_names_the_models_line():
    def case(engine):
        counting_operators()
        records = []
        handler = logging.Handler()
        handler.emit = lambda record: records.append(record.getMessage())
        logging.getLogger("isotrain").addHandler(handler)
        on_features(engine, engine.prepare(stack(Sorting), plan={"up": "column"}))
        return [message for message in records if message.startswith("sort at")]

    (message,), _ = run_engine(case, "tp=2", compile=True)
    assert f"test_compile.py:{Sorting.forward.__code__.co_firstlineno + 1} " in message


def test_the_users_own_compiler_is_never_handed_split_tensors():
    def case(engine):
        model = engine.prepare(stack(Gated))
        if isinstance(engine, PlainPyTorch):
            return on_features(engine, model), gradients(model)
        torch.compiler.set_stance(force_backend="aot_eager")
        head = torch.compile(lambda x: x.square().mean())
        x = torch.randn(4, 6, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        return engine.backward(head(model(x.to(DEVICE)))), gradients(model)

    assert_same(case, "tp=2,sp=true", compile=True)

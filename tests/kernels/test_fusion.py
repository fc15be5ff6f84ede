"""Kernels in users' models: the same numbers, and only where a layer is what it seems."""

import copy
import io
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from isotrain import Engine, InputError, IsotrainError
from isotrain.models import GPT
from isotrain.parallel.data.graph import walk
from isotrain.parallel.fusion import fuse
from isotrain.parallel.fusion.logits import Logits
from tests import cases
from tests.harness import DEVICE, assert_close, assert_same, gradients, run_engine, run_ranks

WIDTH, WORDS = 6, 11


def nodes(tensor):
    return {node.name() for node in walk([tensor]).nodes}


def both(make):
    torch.manual_seed(0)
    plain = make().double()
    for p in plain.parameters():
        nn.init.normal_(p, std=0.5)
    fused = copy.deepcopy(plain)
    fuse(fused)
    return fused, plain


def Norm(formula, bias=False):
    class Norm(nn.Module):
        forward = formula

    norm = Norm()
    norm.eps, norm.notes, norm.config = 1e-3, [], SimpleNamespace(scale=1)
    norm.weight = nn.Parameter(torch.ones(WIDTH))
    norm.register_parameter("bias", nn.Parameter(torch.ones(WIDTH)) if bias else None)
    return norm


def rms(m, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + m.eps)


def standard(m, x, unbiased=False):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (x.var(-1, unbiased, keepdim=True) + m.eps).sqrt() * m.weight + m.bias


class MyGELU(nn.Module):
    def __init__(self, limit=None):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        y = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return y if self.limit is None else y.clamp(max=self.limit)


class Gated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.w2, self.w3 = nn.Linear(9, WIDTH), nn.Linear(WIDTH, 9)
        self.w1, self.activation = nn.Linear(WIDTH, 9), activation

    def forward(self, x):
        return self.w2(self.activation(self.w1(x)) * self.w3(x))


def noting(m, x):
    m.notes.append(1)
    return rms(m, x) * m.weight


KERNELS = {"_RMSNormBackward", "NativeLayerNormBackward0", "GeluBackward0", "_SwiGLUBackward"}
LAYERS = {
    "rms": (lambda: Norm(lambda m, x: m.weight * rms(m, x)), "_RMSNormBackward"),
    "torch's rms": (lambda: nn.RMSNorm(WIDTH, 1e-3), "_RMSNormBackward"),
    "layer norm": (lambda: Norm(standard, bias=True), "NativeLayerNormBackward0"),
    "gelu": (MyGELU, "GeluBackward0"),
    "swiglu": (lambda: Gated(nn.SiLU()), "_SwiGLUBackward"),
    "one plus weight": (lambda: Norm(lambda m, x: (1 + m.weight) * rms(m, x)), None),
    "in float32": (lambda: Norm(lambda m, x: m.weight * rms(m, x.float())), None),
    "unbiased": (lambda: Norm(lambda m, x: standard(m, x, True), bias=True), None),
    "detached": (lambda: Norm(lambda m, x: m.weight * torch.no_grad()(rms)(m, x) + 0 * x), None),
    "by length": (lambda: Norm(lambda m, x: m.weight * rms(m, x) * (x.size(1) < 5)), None),
    "reads a config": (lambda: Norm(lambda m, x: m.weight * rms(m, x) * m.config.scale), None),
    "a function for a gate": (lambda: Gated(F.silu), "_SwiGLUBackward"),
    "takes notes": (lambda: Norm(noting), None),
    "gelu clipped far out": (lambda: MyGELU(limit=50), None),
    "another gate": (lambda: Gated(nn.Sigmoid()), None),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gets_a_kernel_only_if_it_computes_the_same(name):
    make, kernel = LAYERS[name]
    fused, plain = both(make)
    x = (torch.randn(2, 7, WIDTH).double() * 40).requires_grad_()
    random_state = torch.get_rng_state()
    found, expected = fused(x), plain(x)
    assert nodes(found) & KERNELS == ({kernel} if kernel else set())
    assert_close(
        (found, *torch.autograd.grad(found.sum(), [x, *fused.parameters()])),
        (expected, *torch.autograd.grad(expected.sum(), [x, *plain.parameters()])),
    )
    assert getattr(fused, "notes", None) == getattr(plain, "notes", None)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.quick
def test_later_changes_to_a_layer_and_hooks_on_it_hold():
    x = torch.randn(3, WIDTH).double()
    norms, mlps, seen = both(LAYERS["rms"][0]), both(LAYERS["swiglu"][0]), []
    for norm, mlp in zip(norms, mlps, strict=True):
        mlp(norm(x))
        norm.eps = 0.5
        mlp.activation.register_forward_hook(lambda _, __, y: seen.append(y))
    assert_close(*(mlp(norm(x)) for norm, mlp in zip(norms, mlps, strict=True)))
    assert len(seen) == 2


@pytest.mark.quick
def test_layers_of_one_class_are_told_apart():
    def stack():
        first = Norm(lambda m, x: m.weight * rms(m, x) + (0 if m.bias is None else m.bias))
        second = copy.deepcopy(first)
        second.bias = nn.Parameter(torch.ones(WIDTH))
        return nn.Sequential(Gated(F.silu), Gated(F.gelu), first, second)

    x = torch.randn(3, WIDTH).double()
    assert_close(*(model(x) for model in both(stack)))


@pytest.mark.quick
def test_a_vectorised_jacobian_passes_through_the_kernels():
    x, jacobian = torch.randn(3, WIDTH).double(), torch.autograd.functional.jacobian
    models = both(lambda: nn.Sequential(LAYERS["rms"][0](), Gated(F.silu)))
    assert_close(*(jacobian(model, x, vectorize=True) for model in models))


@pytest.mark.quick
def test_a_gated_mlp_keeps_its_own_cast_under_autocast():
    class Casting(Gated):
        def forward(self, x):
            return super().forward(x).to(x.dtype)

    x = torch.randn(3, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*(model.float()(x) for model in both(lambda: Casting(F.silu))), tolerance=0)


def test_transformers_layers_are_recognised():
    ids = torch.randint(67, (2, 9))
    for model, expected in [
        (cases.llama(), {"_RMSNormBackward", "_SwiGLUBackward", "_EmbeddingBackward"}),
        (cases.gpt2(), {"GeluBackward0", "_LinearBackward"}),
    ]:
        fuse(model)
        assert expected <= nodes(model(ids, labels=ids).loss)


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        return self.head(self.tokens(ids).tanh())


IDS = torch.randint(WORDS, (4, 150), generator=torch.Generator().manual_seed(0))


def shifted_loss(logits, ids=IDS, **options):
    rows = logits[..., :-1, :].contiguous().double().view(-1, WORDS)
    return F.cross_entropy(rows, ids[:, 1:].flatten(), ignore_index=3, **options)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def changed_after_a_view_and_a_copy(logits):
    view, copied = logits.view(-1, WORDS), logits[:, 1:].contiguous()
    logits.mul_(3)
    return F.cross_entropy(view, IDS.flatten()) + shifted_loss(copied, IDS[:, 1:])


def hooked(logits):
    logits.register_hook(torch.sin)
    return shifted_loss(logits)


USES = {
    "mean": (shifted_loss, True),
    "sum": (lambda z: shifted_loss(z, reduction="sum") / 100, True),
    "read afterwards": (lambda z: shifted_loss(z) + z.logsumexp(-1).square().mean(), True),
    "no label": (lambda z: shifted_loss(z, torch.full_like(IDS, 3)).nan_to_num(), True),
    "compiled": (lambda z: torch.compile(shifted_loss, backend="eager")(z), True),
    "smoothed": (lambda z: shifted_loss(z, label_smoothing=0.1), False),
    "by token": (lambda z: shifted_loss(z, reduction="none").square().mean(), False),
    "some words": (lambda z: F.cross_entropy(z[..., 1:].flatten(0, 1), IDS.flatten() // 2), False),
    "classes second": (lambda z: F.cross_entropy(z.transpose(1, 2), IDS), False),
    "rounded": (lambda z: shifted_loss(z.float()), False),
    "custom function": (lambda z: shifted_loss(Doubled.apply(z[:, :])), False),
    "checkpointed": (lambda z: checkpoint(shifted_loss, z, use_reentrant=False), False),
    "reentrant": (lambda z: checkpoint(shifted_loss, z, use_reentrant=True), False),
    "changed in place": (changed_after_a_view_and_a_copy, False),
    "hooked": (hooked, False),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", USES)
def test_logits_are_right_whatever_is_done_with_them(name):
    use, is_fused = USES[name]
    results = []
    for model in both(Speller):
        loss = use(model(IDS))
        results.append(("_LinearCrossEntropyBackward" in nodes(loss), loss))
        loss.backward()
        results[-1] += (gradients(model),)
    assert results[0][0] == is_fused
    assert_close(results[0][1:], results[1][1:])


@pytest.mark.quick
def test_logits_read_after_the_step_are_those_of_the_old_weights():
    fused, plain = both(Speller)
    logits = fused(IDS)
    shifted_loss(logits).backward()
    torch.optim.SGD(fused.parameters(), lr=1).step()
    assert type(logits) is Logits
    torch.save(logits, file := io.BytesIO())
    assert type(logits) is torch.Tensor
    assert_close(torch.load(io.BytesIO(file.getvalue())), plain(IDS))


@pytest.mark.quick
def test_asking_for_a_gradient_that_the_fused_loss_skips_is_refused():
    model, _ = both(Speller)
    loss = shifted_loss(logits := model(IDS))
    with pytest.raises(IsotrainError, match="fuse=False"):
        torch.autograd.grad(loss, logits, allow_unused=True)
    for wanted in ([logits], [logits, model.head.bias]):
        with pytest.raises(IsotrainError, match="fuse=False"):
            torch.autograd.grad(loss + logits.square().mean(), wanted, retain_graph=True)
    logits.retain_grad()
    with pytest.raises(IsotrainError, match="fuse=False"):
        loss.backward()


@pytest.mark.quick
def test_a_fused_loss_under_autocast_is_within_bf16_rounding():
    results = []
    for model in both(Speller):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model.float()(IDS).flatten(0, 1), IDS.flatten().flip(0))
        results.append((nodes(loss), loss))
        loss.backward()
        results[-1] += (gradients(model),)
    assert "_LinearCrossEntropyBackward" in results[0][0]
    assert_close(results[0][1], results[1][1], 1e-6)
    assert_close(results[0][2], results[1][2], 2e-3)


def long_rows():
    return torch.randint(WORDS, (9, 300), generator=torch.Generator().manual_seed(0))


@pytest.mark.cpu("a GPU's fused loss is Liger's, which test_gpu.py interprets")
def test_fused_losses_give_one_process_s_numbers():
    def loss(model, ids):
        value = shifted_loss(model(ids), ids)
        if "forward" in vars(model):
            assert "_LinearCrossEntropyBackward" in nodes(value)
        return value

    case = cases.training(lambda: both(Speller)[1], loss, long_rows, 5, epochs=1, plain=False)
    assert_same(case, "micro=2", "dp=2", "dp=2,zero=3", "dp=2,zero=2,micro=2")


@pytest.mark.cpu("a GPU's fused loss is Liger's, which test_gpu.py interprets")
def test_the_zoo_fuses_its_loss_in_a_pipeline_too():
    def gpt():
        torch.manual_seed(0)
        return GPT(WORDS, context=300, width=8, depth=2, heads=2).double()

    def loss(model, ids):
        return model(ids, labels=ids).loss

    def case(engine):
        with torch.profiler.profile() as profile:
            result = cases.training(gpt, loss, long_rows, 5, epochs=1, plain=False)(engine)
        is_last = isinstance(engine, Engine) and engine.process_index == 1
        assert ("_LinearCrossEntropy" in {event.name for event in profile.events()}) == is_last
        return result

    assert_same(case, "pp=2,micro=2", "pp=2,micro=2,schedule=zero-bubble")
    assert_same(cases.training(gpt, loss, long_rows, 5, epochs=1), "pp=2,micro=2", "tp=2", "cp=2")


def test_weight_gradients_are_written_where_they_are_summed():
    def case(engine):
        model = engine.prepare(both(Speller)[1])
        loss = model(IDS[:1, :5].to(engine.device)).sum()
        returned = []
        for node in walk([loss]).nodes:
            if node.name() in ("_LinearBackward", "_EmbeddingBackward"):
                node.register_hook(lambda gradients, _: returned.append(gradients[1]))
        engine.backward(loss, weight=1)
        return returned, gradients(model)

    plain = both(Speller)[1]
    plain(IDS[:1, :5]).sum().backward()
    for returned, found in run_engine(case, "dp=2"):
        # A GPU leaves the embedding to torch.
        assert returned == [None] * (2 if DEVICE == "cpu" else 1)
        assert_close(found, gradients(plain))


def nested_gradient(model, batch):
    """As deep equilibrium models do, a hook differentiates a layer again."""
    hidden = model[:2](batch[0])
    mixed = model[2](hidden)
    again = mixed.clone()
    again.register_hook(lambda g: g + torch.autograd.grad(mixed, hidden, g, retain_graph=True)[0])
    return F.cross_entropy(model[3:](again), batch[1])


def frozen_after_the_forward_pass(model, batch):
    loss = cases.classify(model.requires_grad_(True), batch)
    model[2].requires_grad_(False)
    return loss


def test_only_the_backward_pass_itself_writes_gradients_and_only_of_trained_weights():
    assert_same(cases.training(loss=nested_gradient), "dp=2")
    assert_same(cases.training(loss=frozen_after_the_forward_pass), "dp=2", "dp=2,zero=3")


@pytest.mark.parametrize(
    ("layout", "argument", "variable", "expected"),
    [
        (None, None, "", False),
        (None, True, "0", True),
        ("micro=2", None, "", True),
        ("micro=2", None, "0", False),
    ],
)
def test_fusion_is_off_only_in_a_plain_process(layout, argument, variable, expected):
    def case():
        model = Engine(layout, fuse=argument).prepare(Speller())
        return "_LinearBackward" in nodes(model(IDS[:1, :5].to(DEVICE)))

    assert run_ranks(case, 1, env={"ISOTRAIN_FUSE": variable}) == [expected]


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("ISOTRAIN_FUSE", "flase")
    with pytest.raises(InputError, match="ISOTRAIN_FUSE=flase"):
        Engine()

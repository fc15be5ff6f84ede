"""What `fuse` does on a GPU, on the simulated ones. Liger's kernels run in Triton's interpreter."""

import collections
import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isotrain import Engine, IsotrainWarning
from isotrain.kernels import activations, cross_entropy
from isotrain.parallel.fusion import fuse, logits
from tests import cases
from tests.harness import PlainPyTorch, assert_same, on_host, run_engine, run_ranks
from tests.kernels.interpreter import interpret
from tests.kernels.test_fusion import Gated, MyGELU, Norm, nodes, rms, standard
from tests.kernels.test_liger import assert_near, drawn, in_a_rank, outcome

pytestmark = pytest.mark.sim
HALF, SINGLE = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", IsotrainWarning)
        yield


def llama_norm(m, x):
    return m.weight * rms(m, x.float()).to(x.dtype)


def pair(layer, width, dtype):
    torch.manual_seed(0)
    for name, _ in [*layer.named_parameters(recurse=False)]:
        setattr(layer, name, nn.Parameter(torch.randn(width)))
    fuse(fused := copy.deepcopy(plain := layer.to("cuda", dtype)))
    return fused, plain


def run(layer, x, autocast=None):
    """The layer's results, and the calls of torch's fused operations."""
    with torch.autocast("cuda", autocast, autocast is not None):
        # The first call is the probe's.
        layer(x)
        with torch.profiler.profile() as profile:
            y = layer(x)
    fused = ("aten::rms_norm", "aten::native_layer_norm", "aten::gelu")
    calls = {event.name.removeprefix("aten::") for event in profile.events() if event.name in fused}
    return outcome(y, [x, *layer.parameters()]), calls


LAYERS = {
    "Llama's norm": (lambda: Norm(llama_norm), "rms_norm"),
    "a norm without casts": (lambda: Norm(lambda m, x: m.weight * rms(m, x)), "rms_norm"),
    "layer norm": (lambda: Norm(standard, bias=True), "native_layer_norm"),
    "gelu": (MyGELU, "gelu"),
}
# The dtypes of the input, the weights and autocast.
PRECISIONS = [
    (HALF, HALF, None),
    (HALF, HALF, HALF),
    (HALF, SINGLE, HALF),
    (SINGLE, SINGLE, HALF),
    (SINGLE, HALF, HALF),
    (torch.float16, torch.float16, None),
]


@pytest.mark.parametrize(("given", "weights", "autocast"), PRECISIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_hand_written_layers_get_torch_s_kernels_in_half_precision(name, given, weights, autocast):
    make, kernel = LAYERS[name]
    # Few rows, since the simulator's layer norm is the CPU's, which sums them in half precision.
    for width, rows in [(4, (8,)), (8, (8,)), (64, (2, 4)), (2048, (2, 2, 2))]:
        (x,), (fused, plain) = drawn(given, (*rows, width)), pair(make(), width, weights)
        (found, calls), (expected, _) = run(fused, x, autocast), run(plain, x, autocast)
        assert calls == {kernel}
        assert_near(found, expected, 0.02 if HALF in (given, weights) else 0.003)


def test_torch_s_norm_gets_operands_of_one_dtype_and_no_autocast(monkeypatch):
    """Otherwise it would not be fused, or would compute and keep float32."""
    seen, own = [], F.rms_norm

    def noting(x, shape, weight, eps):
        if x.is_cuda:
            seen.append((x.dtype, weight.dtype, torch.is_autocast_enabled("cuda")))
        return own(x, shape, weight, eps)

    monkeypatch.setattr(F, "rms_norm", noting)
    for weights in (HALF, SINGLE):
        seen.clear()
        run(pair(Norm(llama_norm), 8, weights)[0], *drawn(HALF, (3, 8)), HALF)
        assert set(seen) == {(weights, weights, False)}


def test_a_norm_that_is_another_formula_in_half_precision_keeps_its_forward():
    def doubled(m, x):
        return llama_norm(m, x) * (2 if x.dtype == HALF else 1)

    def clamped(m, x):
        return llama_norm(m, x.clamp(-9, 9) if x.dtype == HALF else x)

    (x,) = drawn(HALF, (3, 8))
    fused, plain = pair(Norm(clamped), 8, HALF)
    assert_near(run(fused, x * 20)[0], run(plain, x * 20)[0], 0)
    fused, plain = pair(Norm(doubled), 8, HALF)
    with pytest.warns(IsotrainWarning, match="kernel for Norm differs.*fuse=False") as said:
        assert_near(run(fused, x)[0], run(plain, x)[0], 0)
    assert len(said) == 1


def interpreting(case):
    """The case with Liger under an Engine, and a fused loss for a few tokens too."""

    started = []

    def run(engine):
        if not isinstance(engine, Engine):
            return case(engine)
        if not started:
            started.append(interpret("cuda"))
            logits.chunk_rows = lambda width: 1
        started[0].clear()
        result = case(engine)
        used = collections.Counter(started[0])
        # Each comparison at first use launches its kernel once.
        assert used["_swiglu_backward_kernel"] > 1
        is_last = engine.layout.pp == 1 or engine.process_index == 1
        assert (used["liger_cross_entropy_kernel"] > 1) == is_last
        return result

    return run


def test_layouts_give_one_process_s_numbers_with_liger():
    case = cases.training(
        cases.llama, cases.own_loss, lambda: cases.sentences(8, 6), 4, epochs=1, plain=False
    )
    layouts = ["dp=2", "dp=2,zero=3", "pp=2,micro=2", "pp=2,micro=2,schedule=zero-bubble"]
    layouts += ["micro=2,recompute=full", "recompute=selective"]
    assert_same(interpreting(case), *layouts, tolerance=1e-5, fuse=True)


def test_layouts_in_bf16_are_within_its_rounding_of_plain_autocast():
    def loss(model, batch):
        with torch.autocast("cuda", HALF):
            return model(**batch).loss

    def half_with_wide_norms():
        model = cases.llama()
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                layer.to(HALF)
        return model

    data = functools.partial(cases.sentences, 4, 6)
    case = cases.training(half_with_wide_norms, loss, data, 4, epochs=1, plain=False)
    expected = on_host(case(PlainPyTorch()))
    for layout in ("dp=2,zero=3", "pp=2,micro=2"):
        for found in run_engine(interpreting(case), layout):
            assert_near(found["losses"], expected["losses"], 1e-3)
            assert_near(found["gradients"].values(), expected["gradients"].values(), 0.02)


@pytest.mark.parametrize("precision", ["bf16", "bf16,weights=half"])
def test_a_steady_bf16_step_uses_every_kernel_and_never_waits_for_the_device(precision):
    def case(fuses):
        from tests.simcuda.device import counting_syncs

        launches, logits.chunk_rows = interpret("cuda") if fuses else [], lambda width: 1
        engine, model = Engine(precision=precision, fuse=fuses), cases.llama()
        model, optimizer = engine.prepare(model, cases.sgd(model.parameters()))
        ids, losses = torch.arange(12, device="cuda").view(2, 6), []
        for _ in range(3):
            launches.clear()
            with counting_syncs() as syncs, torch.profiler.profile() as profile:
                losses.append(engine.backward(model(ids, labels=ids).loss))
                optimizer.step()
                optimizer.zero_grad()
        norms = sum(event.name == "aten::rms_norm" for event in profile.events())
        return losses, dict(syncs), norms, len(launches)

    (found, syncs, norms, launches), (expected, *_) = (
        run_ranks(case, 1, fuses)[0] for fuses in (True, False)
    )
    assert (syncs, norms, launches) == ({}, 5, 5)
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-3)


class Traffic(TorchDispatchMode):
    """The bytes that operators read and write, as if each touched its operands once."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__.split(".")[0]
        if func.is_view or "empty" in name or name in ("_unsafe_view", "gather"):
            return result
        # These do not read their first operand, or only its elements at the labels.
        skipped = name in ("copy_", "nll_loss_forward") or (kwargs or {}).get("beta") == 0
        read = args[:1] if name == "nll_loss_backward" else args[skipped:]
        self.total += sum(x.nbytes for x in tree_leaves((read, result)) if torch.is_tensor(x))
        return result


def traffic(step):
    step()
    with Traffic() as counter:
        step()
    return counter.total


class Head(nn.Module):
    """With 64 tokens it has the proportions of Llama's 1B at 8,192."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(1000, 16), nn.Linear(16, 1000, bias=False)

    def forward(self, x, labels):
        with torch.autocast("cuda", HALF):
            return F.cross_entropy(self.head(x).float(), labels)


@pytest.mark.parametrize("has_liger", [True, False])
@in_a_rank
def test_the_loss_and_swiglu_move_no_more_bytes_than_eager(has_liger):
    launches = interpret("cuda") if has_liger else []
    logits.chunk_rows, cross_entropy._gpu_chunk_rows = lambda width: width, lambda weight: 32
    # Under a dispatch mode, as this counter is, SwiGLU would copy its inputs.
    activations.in_dispatch_mode = lambda: False
    labels, (x, hidden) = torch.arange(64, device="cuda"), drawn(SINGLE, (64, 16), (64, 6))

    def of_loss(model):
        return traffic(lambda: torch.autograd.grad(model(x, labels), [x, model.head.weight]))

    def of_mlp(model):
        return traffic(
            lambda: torch.autograd.grad(model(hidden).sum(), [hidden, *model.parameters()])
        )

    (ours, eager), count = map(of_loss, pair(Head(), 0, SINGLE)), 64 * 1000
    # Liger's kernel reads the bf16 logits twice, and writes them once.
    ours += 6 * count * has_liger
    assert (round(ours / count), round(eager / count)) == (28 if has_liger else 47, 47)
    fused, plain = pair(Gated(nn.SiLU()), 0, SINGLE)
    ours, eager = of_mlp(fused), of_mlp(plain)
    # Of eager's 14 passes over the hidden tensor, Liger's kernels make 3 and 5.
    assert eager - ours == (14 * 64 * 9 * 4 if has_liger else 0)
    assert len(set(launches)) == 3 * has_liger


def test_the_embedding_is_torch_s_own():
    fused, _ = pair(nn.Sequential(nn.Embedding(5, 3)), 0, SINGLE)
    assert "EmbeddingBackward0" in nodes(fused(torch.zeros(9, dtype=torch.int64, device="cuda")))

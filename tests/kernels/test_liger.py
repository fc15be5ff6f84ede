"""Liger's kernels against plain PyTorch: interpreted, and compiled for an H100 but not run."""

import contextlib
import copy
import functools
import io
import sys
import tempfile
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from isotrain import IsotrainWarning, kernels
from isotrain.kernels import cross_entropy, liger
from isotrain.parallel.fusion import fuse
from isotrain.parallel.recompute import recompute
from tests.harness import DEVICE, run_ranks
from tests.kernels.interpreter import interpret, use_liger
from tests.kernels.test_fusion import WIDTH, WORDS, Gated, Speller, nodes

# As a share of a result's norm: about a unit of rounding in half precision.
TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
LABELS = [3, -100, 0, 36, 3, -100, 1]


def in_a_rank(test):
    """Triton, and isotrain's verdicts on its kernels, last as long as a process."""

    @functools.wraps(test)
    def run(**arguments):
        run_ranks(functools.partial(test, **arguments), 1)

    return run


def drawn(dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]


def outcome(result, inputs, **options):
    gradient = torch.linspace(2, -1, result.numel()).to(result).view(result.shape)
    return result, *torch.autograd.grad(result, inputs, gradient, **options)


def assert_near(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()


def plain_loss(rows, weight, bias, labels, dtype):
    return F.cross_entropy(F.linear(rows, weight, bias).to(dtype), labels, reduction="sum")


@pytest.mark.parametrize(
    ("dtype", "loss_dtype"),
    [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2],
)
@in_a_rank
def test_the_loss_and_its_gradients_are_plain_torch_s(dtype, loss_dtype):
    launches = interpret(DEVICE)
    cross_entropy._gpu_chunk_rows = lambda weight: 3
    inputs = drawn(dtype, (7, 4), (37, 4), (37,))
    # Every other label of a longer row, so that they do not lie side by side.
    labels = torch.tensor(LABELS, device=DEVICE).repeat_interleave(2)[::2]
    found = kernels.linear_cross_entropy(*inputs, labels, -100, loss_dtype)
    expected = plain_loss(*inputs, labels, loss_dtype)
    assert_near(outcome(found, inputs), outcome(expected, inputs), TOLERANCE[dtype])
    # The comparison at first use, and three chunks.
    assert launches == ["liger_cross_entropy_kernel"] * 4


@in_a_rank
def test_a_vocabulary_wider_than_a_block_and_a_batch_without_labels():
    interpret(DEVICE)
    inputs = drawn(torch.float32, (2, 4), (40000, 4), (40000,))
    for given in ([39999, 5], [-100, -100]):
        labels = torch.tensor(given, device=DEVICE)
        found = kernels.linear_cross_entropy(*inputs, labels)
        assert "_LinearCrossEntropyBackward" in nodes(found)
        expected = plain_loss(*inputs, labels, torch.float32)
        assert_near(outcome(found, inputs), outcome(expected, inputs), 1e-5)


@in_a_rank
def test_a_label_out_of_range_never_reaches_the_kernel():
    launches = interpret(DEVICE)
    rows, weight = drawn(torch.float32, (2, 4), (5, 4))
    for label in (5, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            kernels.linear_cross_entropy(
                rows, weight, None, torch.tensor([0, label], device=DEVICE)
            )
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", TOLERANCE)
@in_a_rank
def test_swiglu_is_plain_torch_s_and_leaves_its_inputs_alone(dtype):
    launches = interpret(DEVICE)
    gate, up = inputs = drawn(dtype, (2, 3, 10), (2, 3, 10))
    before = [x.detach().clone() for x in inputs]
    expected = outcome(F.silu(gate) * up * 2, inputs)
    assert_near(outcome(kernels.swiglu(gate, up).mul_(2), inputs), expected, TOLERANCE[dtype])
    assert launches == ["_swiglu_forward_kernel", "_swiglu_backward_kernel"] * 2
    assert_near(inputs, before, 0)


def gated_pair():
    torch.manual_seed(0)
    plain = Gated(nn.SiLU()).to(DEVICE)
    fuse(fused := copy.deepcopy(plain))
    return fused, plain


def twice(model, x):
    y = model(x)
    return *outcome(y, [x], retain_graph=True), *outcome(y, [x])


def hooked(model, x):
    seen = []
    model.w1.register_forward_hook(lambda _, __, y: seen.append(y))
    return *outcome(model(x), [x]), *seen


def with_a_forward_that_keeps_its_result(model, x):
    seen, own = [], model.w3.forward
    model.w3.forward = lambda x: seen.append(own(x)) or seen[-1]
    return *outcome(model(x), [x]), *seen


def recomputed(mode, model, x):
    recompute(model, mode)
    return outcome(model(x), [x, *model.parameters()])


def second_derivative(model, x):
    return outcome(outcome(model(x), [x], create_graph=True)[1], [x])


# Each use of a gated MLP, and whether its gradients can take the projections' memory.
USES = {
    "once": (lambda model, x: outcome(model(x), [x, *model.parameters()]), [True]),
    "twice": (twice, [False, True]),
    "hooked": (hooked, [False]),
    "another forward": (with_a_forward_that_keeps_its_result, [False]),
    "recomputed": (functools.partial(recomputed, "full"), [True]),
    "selectively": (functools.partial(recomputed, "selective"), [False]),
    "second derivative": (second_derivative, []),
    "jacobian": (lambda m, x: [torch.autograd.functional.jacobian(m, x, vectorize=True)], []),
}


@pytest.mark.parametrize("name", USES)
@in_a_rank
def test_swiglu_overwrites_only_what_nothing_else_can_read(name):
    interpret(DEVICE)
    (use, expected), (fused, plain) = USES[name], gated_pair()
    (x,), forward, backward = drawn(torch.float32, (3, WIDTH)), liger.swiglu, liger.swiglu_backward_
    gates, overwritten = [], []

    def noting_forward(gate, up):
        gates.append(gate)
        return forward(gate, up)

    def noting_backward(gradient, gate, up):
        # The comparison at first use has eight rows.
        if len(gate) == len(x):
            overwritten.append(
                gate.data_ptr() == gates[-1 if name == "recomputed" else 1].data_ptr()
            )
        backward(gradient, gate, up)

    liger.swiglu, liger.swiglu_backward_ = noting_forward, noting_backward
    assert_near(use(fused, x), use(plain, x), 1e-5)
    assert overwritten == expected


def both_kernels():
    """A model with a head and a SwiGLU: it must equal plain PyTorch. Returns the kernels used."""
    torch.manual_seed(0)
    plain = Speller()
    plain.tokens = nn.Sequential(plain.tokens, Gated(nn.SiLU()))
    fuse(fused := copy.deepcopy(plain.to(DEVICE)))
    ids = torch.randint(WORDS, (260,)).to(DEVICE)
    losses = [F.cross_entropy(model(ids), ids) for model in (fused, plain)]
    used = nodes(losses[0]) & {"_LigerSwiGLUBackward", "_LinearCrossEntropyBackward"}
    found, expected = (
        outcome(x, [*m.parameters()]) for x, m in zip(losses, (fused, plain), strict=True)
    )
    assert_near(found, expected, 1e-5)
    return used


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [function(), function()]
    return results, [str(w.message) for w in caught if w.category is IsotrainWarning]


@in_a_rank
def test_kernels_that_cannot_run_step_aside_with_one_warning_each():
    # Without the interpreter, Triton looks for a GPU's driver.
    use_liger(DEVICE)
    used, said = warnings_of(both_kernels)
    assert used == [set(), set()] and len(said) == 2
    assert "SwiGLU cannot run" in said[0] and "cross-entropy cannot run" in said[1]
    assert all("fuse=False" in message for message in said)


@in_a_rank
def test_a_kernel_whose_gradient_is_a_little_off_steps_aside():
    interpret(DEVICE)
    own = liger.swiglu_backward_
    liger.swiglu_backward_ = lambda gradient, *saved: own(gradient * 1.0001, *saved)
    used, (said,) = warnings_of(both_kernels)
    assert used == [{"_LinearCrossEntropyBackward"}] * 2 and "SwiGLU differs" in said


@in_a_rank
def test_a_loss_whose_probabilities_are_off_steps_aside_in_bf16_too():
    interpret(DEVICE)
    own = liger.cross_entropy_

    def faulty(logits, *arguments):
        losses = own(logits, *arguments)
        logits.copy_(torch.where(logits > 0, logits * 1.1, logits))
        return losses

    liger.cross_entropy_ = faulty
    (rows,) = drawn(torch.bfloat16, (2, 4))
    verdicts, (said,) = warnings_of(lambda: cross_entropy.has_kernel(rows, 50257, rows.dtype))
    assert verdicts == [False, False] and "cross-entropy differs" in said


@in_a_rank
def test_a_missing_liger_is_mentioned_once_and_is_no_warning():
    use_liger(DEVICE)
    sys.modules["liger_kernel"] = None
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        used, said = warnings_of(both_kernels)
    # A CPU has a chunked loss of its own.
    assert used[0] == ({"_LinearCrossEntropyBackward"} if DEVICE == "cpu" else set())
    assert said == [] and printed.getvalue().count("pip install 'isotrain[gpu]'") == 1


@in_a_rank
def test_the_comparisons_at_first_use_leave_no_trace():
    interpret(DEVICE)
    gate, up, weight = inputs = drawn(torch.float32, (2, 4), (2, 4), (5, 4))
    labels, saved = torch.tensor([0, 1], device=DEVICE), []

    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])]

    before = states()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        hidden = kernels.swiglu(gate, up)
    with torch.inference_mode():
        kernels.linear_cross_entropy(hidden, weight, None, labels)
    assert all(map(torch.equal, states(), before))
    assert len(saved) == 2 and all(x.grad is None for x in inputs)


@pytest.mark.cpu("it uses no device")
@in_a_rank
def test_the_kernels_compile_for_an_h100_with_the_arguments_that_isotrain_gives():

    import triton
    from triton.backends.compiler import GPUTarget

    class H100:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

    built, launch = [], triton.JITFunction.run
    triton.runtime.driver.set_active(H100())
    triton.JITFunction.run = lambda *args, warmup, **options: built.append(
        launch(*args, warmup=True, **options)
    )
    logits, gate = torch.zeros(2, 128256).bfloat16(), torch.zeros(2, 8192).bfloat16()
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        liger.cross_entropy_(logits, torch.tensor([0, 1]), -100)
        liger.swiglu_backward_(liger.swiglu(gate, gate), gate, gate)
        assert [kernel.asm["cubin"][:4] for kernel in built] == [b"\x7fELF"] * 3

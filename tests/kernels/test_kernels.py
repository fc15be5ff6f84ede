"""Each kernel against plain torch, and against finite differences in float64."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from isotrain import kernels
from isotrain.kernels import blas, cross_entropy

pytestmark = pytest.mark.quick

LABELS = torch.tensor([3, -100, 0, 6, 3, -100, 1])
INDEXES = torch.tensor([[1, 4, 1], [0, 2, 4]])
# The second query of the first row sees no key.
ALLOWED = torch.tensor([[[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]], [[1, 1, 1, 1]] * 3]).bool()
ADDED = torch.linspace(-1, 1, 24).double().view(2, 3, 4).masked_fill(~ALLOWED, -math.inf)


def seeded(function):
    def run(*args):
        torch.manual_seed(7)
        return function(*args)

    return run


def attention_weights(scores, scale, mask=None, causal=False):
    """torch's own attention, made to show its weights: keys and values are the identity."""
    eye = torch.eye(scores.size(-1), dtype=scores.dtype).expand(len(scores), -1, -1)
    return F.scaled_dot_product_attention(scores, eye, eye, mask, is_causal=causal, scale=scale)


def softmax_case(*options):
    return (
        lambda s: kernels.scaled_softmax(s, 0.3, *options),
        lambda s: attention_weights(s, 0.3, *options),
        [(2, 3, 4)],
    )


# The kernel, plain torch, and the shapes of the inputs.
CASES = {
    "linear": (kernels.linear, F.linear, [(2, 3, 4), (5, 4), (5,)]),
    "linear of a vector": (kernels.linear, F.linear, [(4,), (5, 4)]),
    "embedding": (
        lambda w: kernels.embedding(INDEXES, w).mul_(2),
        lambda w: F.embedding(INDEXES, w) * 2,
        [(5, 3)],
    ),
    "linear and cross-entropy": (
        lambda x, w, b: kernels.linear_cross_entropy(x, w, b, LABELS) * 0.7,
        lambda x, w, b: F.cross_entropy(x @ w.T + b, LABELS, reduction="sum") * 0.7,
        [(7, 4), (8, 4), (8,)],
    ),
    "rms norm": (
        lambda x, w: kernels.rms_norm(x, w, 0.01),
        lambda x, w: w * x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt(),
        [(2, 3, 4), (4,)],
    ),
    "swiglu": (kernels.swiglu, lambda g, u: g * g.sigmoid() * u, [(3, 4), (3, 4)]),
    "bias, dropout and residual": (
        seeded(lambda x, w, b, r: kernels.dropout_add(kernels.linear(x, w, b), r, 0.4, True)),
        seeded(lambda x, w, b, r: r + F.dropout(x @ w.T + b, 0.4)),
        [(6, 4), (5, 4), (5,), (6, 5)],
    ),
    "softmax": softmax_case(),
    "causal softmax": softmax_case(None, True),
    "softmax under a boolean mask": softmax_case(ALLOWED),
    "softmax under an added mask": softmax_case(ADDED),
    # These three are torch's own kernels, in place of the steps that a model may spell out.
    "layer norm": (
        lambda x, w, b: F.layer_norm(x, (4,), w, b, 0.01),
        lambda x, w, b: (x - x.mean(1, True)) / (x.var(1, False, True) + 0.01).sqrt() * w + b,
        [(3, 4), (4,), (4,)],
    ),
    "bias and gelu": (
        lambda x, w, b: F.gelu(kernels.linear(x, w, b)),
        lambda x, w, b: (x @ w.T + b) * (1 + ((x @ w.T + b) / math.sqrt(2)).erf()) / 2,
        [(3, 4), (5, 4), (5,)],
    ),
    "attention": (
        lambda q, k, v: kernels.scaled_softmax(q @ k.mT, 0.5, None, True) @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(1, 2, 3, 4)] * 3,
    ),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda width: 3)


def drawn(shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def outcome(function, inputs):
    result = function(*inputs)
    gradient = torch.linspace(-1, 2, result.numel()).to(result.dtype).view(result.shape)
    return result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], gradient)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_plain_torch_s(name):
    kernel, plain, shapes = CASES[name]
    inputs = drawn(shapes)
    torch.testing.assert_close(outcome(kernel, inputs), outcome(plain, inputs), atol=1e-12, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(kernel(*inputs), plain(*inputs), atol=1e-12, rtol=0)
    for frozen in inputs if len(inputs) > 1 else ():
        some = [x.detach() if x is frozen else x for x in inputs]
        torch.testing.assert_close(outcome(kernel, some), outcome(plain, some), atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives_match_finite_differences(name):
    kernel, _, shapes = CASES[name]
    assert gradcheck(kernel, drawn(shapes))
    assert gradgradcheck(kernel, drawn(shapes), fast_mode=True)


@pytest.mark.parametrize("name", ["linear", "rms norm", "swiglu", "linear and cross-entropy"])
def test_torch_func_gets_the_definition(name):
    kernel, plain, shapes = CASES[name]
    inputs = drawn(shapes)
    found, expected = (torch.func.jacfwd(f)(*inputs) for f in (kernel, plain))
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def test_linear_under_autocast_has_torch_s_bits():
    inputs = drawn([(2, 3, 4), (5, 4), (5,)], torch.float32)
    found, expected = (
        outcome(torch.autocast("cpu", torch.bfloat16)(f), inputs)
        for f in (kernels.linear, F.linear)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    inputs = drawn([(5, 3)])
    found = outcome(lambda w: kernels.embedding(INDEXES, w, -1), inputs)
    torch.testing.assert_close(found, outcome(lambda w: F.embedding(INDEXES, w, -1), inputs))


def test_cross_entropy_holds_one_chunk_of_logits_at_most():
    rows, weight = drawn([(30, 2), (500, 2)], torch.float32)
    with torch.profiler.profile(profile_memory=True) as profile:
        kernels.linear_cross_entropy(rows, weight, None, torch.arange(30)).backward()
    assert max(event.cpu_memory_usage for event in profile.events()) <= 3 * 500 * 4


def test_bad_shapes_and_labels_raise_torch_s_errors():
    x, weight = drawn([(3, 4), (5, 6)])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.linear(x, weight)
    with pytest.raises(IndexError, match="out of bounds"):
        kernels.linear_cross_entropy(x, x, None, torch.tensor([0, 1, 3]))


@pytest.mark.parametrize("add", [False, True])
def test_products_are_right_in_every_memory_order(add):
    """On an AMD processor these go to OpenBLAS."""
    torch.manual_seed(0)
    big = torch.randn(300, 300)
    lefts = [big[:130, :120], big[:120, :130].T, big[:260:2, :240:2], big[0, :120].expand(130, -1)]
    rights = [big[:120, :110], big[:110, :120].T, big[:120, :220:2], big[:120, :1].expand(-1, 110)]
    for a in lefts:
        for b in rights:
            start = torch.randn(130, 110) if add else torch.full((130, 110), math.nan)
            expected = a.double() @ b.double() + (start if add else 0)
            blas.matmul_into(start, a, b, add)
            torch.testing.assert_close(start.double(), expected, atol=2e-4, rtol=0)


@pytest.mark.cpu("a GPU would have to wait to learn which rows")
@pytest.mark.parametrize("padding", [1.0, math.inf])
def test_rows_without_a_gradient_are_left_out_of_the_products(padding):
    torch.manual_seed(0)
    x, weight, head = (torch.randn(n, 8, dtype=torch.float64) for n in (12, 8, 20))
    labels = torch.tensor([3, 1, -100, -100, 0, -100] * 2)
    x[2] = padding

    def gradients(linear, loss):
        inputs = [each.clone().requires_grad_() for each in (x, weight, head)]
        return torch.autograd.grad(loss(linear(*inputs[:2]), inputs[2]), inputs)

    expected = gradients(F.linear, lambda x, w: F.cross_entropy(x @ w.T, labels, reduction="sum"))
    with mock.patch.object(blas, "_suits_openblas", return_value=False) as product:
        found = gradients(
            kernels.linear, lambda x, w: kernels.linear_cross_entropy(x, w, None, labels)
        )
    torch.testing.assert_close(found, expected, equal_nan=True)
    operands = [call.args for call in product.call_args_list]
    scored = sum(len(rows) for rows, other in operands if other.shape == (8, 20))
    assert (scored, len(operands[-1][1])) == ((6, 6) if padding == 1 else (12, 7))

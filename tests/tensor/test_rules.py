"""Operations on split tensors, under arbitrary placements, against the same on whole ones."""

import logging
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from isotrain import Layout
from isotrain.parallel.context import tiles
from isotrain.parallel.tensor import Placed, Placement
from isotrain.parallel.tensor.placed import local_shard, place
from isotrain.parallel.tensor.placement import DimShard
from isotrain.parallel.tensor.registry import run_rule
from isotrain.parallel.tensor.submesh import SubMesh
from isotrain.runtime.job import join
from isotrain.runtime.mesh import Mesh
from isotrain.sharding.wrapper import full_tensor_of
from tests.harness import DEVICE, assert_close, run_ranks

X = (3, 4, 6)
HEADS, KEY_HEADS = (2, 4, 5, 3), (2, 2, 5, 3)
LABELS = torch.tensor([[0, 5, -100, 2], [1, 1, 3, -100], [4, 0, 5, 2]])
SEEN = torch.rand(2, 1, 5, 5, generator=torch.Generator().manual_seed(0)) < 0.4
SEEN[0, 0, 2] = False
attend = F.scaled_dot_product_attention


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def changed(change):
    """Run `change(x, y)` for its effect on a copy of x, which then meets a custom function."""

    def case(x, y):
        x = x.clone()
        result = change(x, y)
        return Cube.apply(x), x + 1, *([] if result is None else [result + 1])

    return case


def view_then_change(x, y):
    row = x[:, 1]
    x.mul_(y.detach())
    return row


def hooked(x):
    x = x * 2
    result = x.sin()
    x.register_hook(lambda gradient: gradient.flip(0))
    return result


def retained(x):
    doubled = x * 2
    doubled.retain_grad()
    doubled.sin().sum().backward(retain_graph=True)
    return doubled.grad * x


def penalty(x, y):
    (slope,) = torch.autograd.grad((x * y).tanh().sum(), x, create_graph=True)
    return slope.square()


def stock_attention(x, memory, weight, bias, out, **options):
    arguments = (6, 3, weight, bias, None, None, False, 0.0, out, None)
    return F.multi_head_attention_forward(x, memory, memory, *arguments, **options)


# Each case is a function and the shapes of its arguments.
CASES = {
    "broadcast": (lambda x, y, z: 2 - x * y / (z.exp() + 1), X, (4, 1), (6,)),
    "scalar": (lambda x, y: x * y + 2**x, X, ()),
    "where": (lambda x, y: torch.where(x > 0, x, y).masked_fill(y < 0, 2.0), X, (4, 6)),
    "activations": (lambda x: F.gelu(x) + F.silu(x) + F.relu(x * 1, inplace=True), X),
    "casts": (lambda x, y: x.type_as(y).to(y).contiguous() + x.new_ones(6) * (x > 0).long(), X, X),
    "reshape": (lambda x: (x.view(12, 6), x.reshape(3, 4, 2, 3), x.flatten(), x.view(8, 9)), X),
    "squeeze": (lambda x: x.unsqueeze(1).squeeze(1).view_as(x)[:1].squeeze(), X),
    "permute": (lambda x: (x.permute(2, 0, 1), x.mT, x.transpose(0, -1), x.movedim(0, 2)), X),
    "expand": (lambda x: x.expand(2, 3, 5, 6), (3, 1, 6)),
    "repeat": (lambda x: (x.repeat_interleave(2, 1), x.repeat(2, 1, 3)), X),
    "slices": (lambda x: (x[:, :-1], x[..., 2:5], x[None, 1:, ..., None], x[:, 3:1]), X),
    "positions": (lambda x: (x[:, 0], x[-1, None, 1:, 2], x[..., ::2], x.select(1, -2)), X),
    "advanced": (lambda x: (x[[2, 0]], x[LABELS > 0], x.narrow(-1, -4, 2)), X),
    "split": (lambda x: (*x.split([1, 5], -1), *torch.chunk(x, 3, dim=1), *x.unbind(0)), X),
    "cat": (lambda x, y: (torch.cat([x, y], 1), torch.stack([x[:, :2], y], -1)), X, (3, 2, 6)),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x) * 1j), (3, 4, 2)),
    "sums": (lambda x: (x.sum(), x.mean(-1, keepdim=True), x.sum((0, 2)), (x > 0).sum(1)), X),
    "variance": (lambda x: (x.var(-1, unbiased=False, keepdim=True), x.std(dim=1), x.var()), X),
    "no variance": (lambda x: (x - x.detach()).std(-1), X),
    "extremes": (lambda x: (x.amax(1), *x.max(-1), x.argmax(0), x.logsumexp(1), x.max()), X),
    "softmax": (lambda x: (x.softmax(-1), F.log_softmax(x, 1), x.cumsum(0), F.normalize(x)), X),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (6,), w, b), X, (6,), (6,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (4, 6), w), X, (4, 6)),
    "complex rms_norm": (lambda x: F.rms_norm(x + 1j * x.cos(), (6,)).imag, X),
    "linear": (lambda x, w, b: F.linear(x, w, b) * F.linear(x, w * 2), X, (5, 6), (5,)),
    "complex linear": (lambda x, w: F.linear(x * (1 + 2j), w * (2 - 1j)).imag, X, (5, 6)),
    "addmm": (lambda x, w, b: torch.addmm(b, x.view(-1, 6), w).view(3, 4, 5), X, (6, 5), (5,)),
    "vector": (lambda x, w: (F.linear(x, w), w @ x), (6,), (5, 6)),
    "matmul": (lambda x, y: x @ y, X, (2, 1, 6, 5)),
    "baddbmm": (lambda z, x, y: z.baddbmm(x, y, beta=0.5, alpha=2), (3, 1, 5), X, (3, 6, 5)),
    "einsum": (lambda x, y: torch.einsum("bqd,bkd->bk", x, y), X, (3, 5, 6)),
    "embedding": (lambda w: F.embedding(LABELS.clamp(min=0), w, padding_idx=1), (6, 4)),
    "loss": (lambda x: F.cross_entropy(x.view(-1, 6), LABELS.view(-1)), X),
    "smoothed": (lambda x: F.cross_entropy(x.mT, LABELS, reduction="none", label_smoothing=0.1), X),
    "weighted": (
        lambda x: F.cross_entropy(x.mT, LABELS, torch.arange(6.0, device=DEVICE).double()),
        X,
    ),
    "unlabelled": (lambda x: F.cross_entropy(x.mT, LABELS * 0 - 100).nan_to_num(7), X),
    "causal": (lambda *qkv: attend(*qkv, is_causal=True, scale=0.3), HEADS, HEADS, HEADS),
    "grouped": (lambda *qkv: attend(*qkv, SEEN, enable_gqa=True), HEADS, KEY_HEADS, KEY_HEADS),
    "biased": (attend, HEADS, (2, 4, 7, 3), (2, 4, 7, 2), (4, 1, 7)),
    "cross causal": (lambda q, k: attend(q, k, k, is_causal=True), HEADS, (2, 1, 7, 3)),
    "self-attention": (
        lambda x, *weights: stock_attention(x, x, *weights, need_weights=False)[0],
        *(X, (18, 6), (18,), (6, 6)),
    ),
    "cross-attention": (
        lambda *tensors: stock_attention(*tensors, key_padding_mask=LABELS.T < 0),
        *((5, 4, 6), X, (18, 6), (18,), (6, 6)),
    ),
    "no rule": (lambda x, y: (x.roll(1, 1), torch.outer(x[0, 0], y), x.tril()), X, (5,)),
    "in place": (changed(lambda x, y: x.add_(y)), X, X),
    "assignment": (changed(lambda x, y: x.__setitem__((slice(None), 1), y[:, 0])), X, X),
    "through a view": (changed(lambda x, y: x.transpose(0, 1)[1:].add_(y[0, 0])), X, X),
    "through a position": (changed(lambda x, y: x[:, 1].add_(y[:, 0])), X, X),
    "through a gathered view": (changed(lambda x, y: x.diagonal().add_(y[0, 0, 0])), X, X),
    "under a view": (changed(view_then_change), X, X),
    "custom functions": (lambda x: Cube.apply(Reverse.apply(x * 1)).sin() + x, X),
    "detached": (lambda x, y: (z := x * 2, z.detach_(), z * y)[-1], X, X),
    "hook": (hooked, X),
    "retained": (retained, X),
    "second derivative": (penalty, X, X),
    "checkpoint": (
        lambda x, w: checkpoint(lambda x: F.linear(x.sin(), w).sin(), x, use_reentrant=False),
        *(X, (5, 6)),
    ),
    "reentrant checkpoint": (
        lambda x, y: checkpoint(lambda x, y: x.sin() * y + x, x, y, use_reentrant=True),
        *(X, X),
    ),
}


def submesh_of(layout):
    job = join()
    submesh = SubMesh(Mesh(job, Layout.parse(layout).resolve(job.size)))
    submesh.mesh.phase.in_lockstep = True
    return submesh


def any_placement(submesh, shape, chance):
    """Even or scattered cuts on any dimensions, which may leave ranks with nothing."""
    shards = []
    for axis, size in enumerate(submesh.sizes):
        if size > 1 and shape and chance.random() < 0.75:
            dim = chance.randrange(len(shape))
            even = np.arange(shape[dim]) * size // shape[dim]
            scattered = [chance.randrange(size) for _ in even]
            shards.append(DimShard.of(axis, dim, chance.choice([even, scattered])))
    return Placement(shape, tuple(shards))


def results_and_gradients(function, shapes, split):
    torch.manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True)
        for shape in shapes
    ]
    results = function(*map(split, leaves))
    results = [full_tensor_of(r) for r in (results if isinstance(results, tuple) else [results])]
    sum(
        (r * torch.randn(r.shape, device=DEVICE)).sum() for r in results if r.requires_grad
    ).backward()
    return results, [leaf.grad for leaf in leaves]


def compare_all(layout, trials):
    global LABELS, SEEN
    submesh, chance = submesh_of(layout), random.Random(layout + next(iter(CASES)))
    tiles.TILE = 2
    LABELS, SEEN = LABELS.to(DEVICE), SEEN.to(DEVICE)

    def split(whole):
        placements.append(any_placement(submesh, tuple(whole.shape), chance))
        return place(submesh, local_shard(submesh, whole, placements[-1]).clone(), placements[-1])

    for name, (function, *shapes) in CASES.items():
        expected = results_and_gradients(function, shapes, lambda whole: whole)
        for _ in range(trials):
            placements = []
            try:
                assert_close(results_and_gradients(function, shapes, split), expected)
            except Exception as error:
                raise AssertionError(f"{name} under {placements}") from error


@pytest.mark.parametrize(("layout", "trials"), [("cp=2,tp=2,sp=true", 4), ("tp=4,tp_mode=2d", 2)])
def test_operations_equal_plain_pytorch_under_any_placement(layout, trials):
    run_ranks(compare_all, 4, layout, trials)


def by_columns(submesh, whole):
    placement = Placement(tuple(whole.shape)).divided(1, whole.ndim - 1, 2)
    return place(submesh, local_shard(submesh, whole.to(DEVICE), placement).clone(), placement)


@pytest.mark.quick
def test_errors_are_those_of_plain_pytorch():
    def rank():
        submesh = submesh_of("tp=2")
        x = by_columns(submesh, torch.zeros(3, 4))
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([4], device=DEVICE), x.T)
        with pytest.raises(IndexError):
            F.cross_entropy(x, torch.tensor([0, 1, -1], device=DEVICE))
        with pytest.raises(IndexError):
            x[:, 4]
        with pytest.raises(RuntimeError, match="do not match"):
            x + torch.zeros(2, device=DEVICE)
        with pytest.raises(RuntimeError, match="invalid for input of size 12"):
            x.view(6)

    run_ranks(rank, 2)


def test_a_call_is_decided_once_and_calls_that_differ_are_not_confused():
    end = torch.tensor(1, device="cpu")
    calls = [
        *(lambda x, n=n: x.long() * n for n in (1, 1.0, True)),
        *(lambda x, n=n: 1 / (x.detach() * n) for n in (0.0, -0.0)),
        *(lambda x, n=n: x[n] for n in (1, True, [1], (1,), [1, 2], (1, 2))),
        *(lambda x, n=n: x[:n] for n in (end, end + 1, np.int64(1), np.int64(2))),
        *(lambda x, n=n: x.view(n, -1, 4) for n in (np.int64(1), np.int64(3))),
        *(lambda x, n=n: torch.cat([x, x], n) for n in (0, 1)),
    ]

    def rank():
        submesh, whole = submesh_of("tp=2"), torch.arange(1.0, 13.0, device=DEVICE).view(3, 4)
        x = by_columns(submesh, whole)
        for call in calls * 2:
            assert_close(full_tensor_of(call(x)), call(whole))
        scale = torch.ones(3, 1, device=DEVICE)
        full_tensor_of(x * scale)
        full_tensor_of(x * scale.requires_grad_()).sum().backward()
        assert_close(scale.grad, whole.sum(1, keepdim=True))
        with mock.patch("isotrain.parallel.tensor.placed.run_rule", wraps=run_rule) as decide:
            for _ in range(3):
                torch.cat([-x.view(3, 2, 2).transpose(0, 1)[..., :1].contiguous()] * 2, dim=-1)
        return decide.call_count

    assert run_ranks(rank, 2) == [6, 6]


def test_gathers_without_a_rule_are_reported_once():
    def rank():
        messages = []
        logging.getLogger("isotrain").addFilter(lambda record: messages.append(record.getMessage()))
        x = by_columns(submesh_of("tp=2"), torch.zeros(3, 4))
        assert isinstance(x.sin(), Placed)
        assert not isinstance(x.roll(1), Placed)
        x.roll(2)
        return messages

    first, second = run_ranks(rank, 2)
    assert len(first) == 1
    assert first[0].startswith("roll at ")
    assert second == []


def test_parts_draw_independent_numbers_and_copies_the_same():
    def rank():
        submesh = submesh_of("cp=2,tp=2")
        torch.manual_seed(0)
        kept = F.dropout(by_columns(submesh, torch.ones(400)), 0.5).local
        return kept, torch.rand((), device=DEVICE)

    masks, afterwards = zip(*run_ranks(rank, 4), strict=True)
    assert masks[0].equal(masks[2])
    assert masks[1].equal(masks[3])
    assert 0.35 < (masks[0] == masks[1]).double().mean() < 0.65
    assert len({float(number) for number in afterwards}) == 1

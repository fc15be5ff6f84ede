"""Ring attention against torch's own on whole tensors, and the calls that it makes."""

import collections
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from isotrain import Layout
from isotrain.parallel.context import Ring, ring_attention
from isotrain.parallel.tensor.placed import local_shard, place
from isotrain.parallel.tensor.placement import Placement, spans
from isotrain.parallel.tensor.strategy import TPStrategy
from isotrain.parallel.tensor.submesh import SubMesh
from isotrain.runtime.group import FINISHED
from isotrain.sharding.wrapper import full_tensor_of
from tests.harness import PlainPyTorch, assert_same


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))

    @property
    def fused(self):
        return sum(n for name, n in self.counts.items() if name.startswith("_scaled_dot_product"))


def masks(length, dtype):
    """By name: a mask for two rows and four heads, and whether the call is causal too."""
    position = torch.arange(length)
    behind = position[:, None] >= position
    right = (position < torch.tensor([[length], [length // 3]]))[:, None, None]
    left = right.flip(-1)
    document = (position * 3 // length).unsqueeze(1)
    lowest = torch.zeros(2, 1, length, length, dtype=dtype)
    slopes = torch.arange(1, 5)[:, None, None] / length
    return {
        "none": (None, False),
        "causal": (None, True),
        "padded keys": (right, False),
        "padded on the left": (left & behind, False),
        "padded and causal": (left, True),
        "packed": ((document == document.T) & behind, False),
        "padded queries": (right.mT, False),
        "a bias for each head": ((slopes * (position - position[:, None])).to(dtype), True),
        "the lowest number": (lowest.masked_fill(~(left & behind), torch.finfo(dtype).min), False),
    }


def attending(length, dtype, width=8):
    """A case: each mask's output and gradients. Under an Engine, no plain product may run."""

    def case(engine):
        submesh = None if isinstance(engine, PlainPyTorch) else SubMesh(engine.mesh)
        results = {}
        for (name, (mask, causal)), heads in itertools.product(
            masks(length, dtype).items(), (4, 2)
        ):
            generator = torch.Generator().manual_seed(0)
            *leaves, weights = (
                torch.randn(2, count, length, width, generator=generator).to(engine.device, dtype)
                for count in (4, heads, heads, 4)
            )
            if name == "the lowest number":
                # torch's kernels disagree on the gradients of rows that hide every key in this way.
                weights = weights * (mask == 0).any(-1, keepdim=True).to(weights.device)
            mask = None if mask is None else mask.to(engine.device)
            leaves = [leaf.requires_grad_() for leaf in leaves]
            output = (by_ring if submesh else by_definition)(submesh, leaves, mask, causal, weights)
            results[name, heads] = output.detach(), [leaf.grad for leaf in leaves]
        return results

    return case


def by_definition(_, leaves, mask, causal, weights):
    if causal and mask is not None:
        ahead = mask.new_ones(mask.size(-1), mask.size(-1), dtype=torch.bool).triu(1)
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask, causal = torch.where(ahead, hidden, mask), False
    with sdpa_kernel(SDPBackend.MATH):
        output = F.scaled_dot_product_attention(*leaves, mask, is_causal=causal, enable_gqa=True)
    output.backward(weights)
    return output


def by_ring(submesh, leaves, mask, causal, weights):
    submesh.mesh.phase.in_lockstep = True
    (zigzag,) = submesh.strategy.stream((1, weights.size(2), 1)).shards
    homes = [Placement(tuple(leaf.shape), (zigzag.at(2),)) for leaf in leaves]
    split = [
        place(submesh, local_shard(submesh, *pair), pair[1])
        for pair in zip(leaves, homes, strict=True)
    ]
    output = F.scaled_dot_product_attention(*split, mask, is_causal=causal, enable_gqa=True)
    with Calls() as calls:
        output.local.backward(local_shard(submesh, weights, output.placement))
    if output.local.numel():
        assert 0 < calls.fused <= submesh.sizes[0] and not calls.counts["bmm"], calls.counts
    return full_tensor_of(output)


@pytest.mark.parametrize(
    ("length", "dtype", "tolerance"),
    [(2, torch.float32, 1e-5), (37, torch.float32, 1e-5), (37, torch.bfloat16, 4e-2)],
)
def test_masked_attention_stays_in_the_fused_kernels(length, dtype, tolerance):
    assert_same(attending(length, dtype), "cp=3", tolerance=tolerance)


def test_rows_that_see_nothing_in_some_of_a_kernels_own_blocks():
    # The CPU's kernel takes 512 keys at a time.
    assert_same(attending(1100, torch.float32), "cp=2", tolerance=2e-5)


class Nowhere:
    """One rank of eight, whose messages go nowhere."""

    size, index, batches = 8, 3, 0

    def send_receive(self, sends, receives):
        assert len(sends) == len(receives)
        self.batches += bool(sends)
        return FINISHED


@pytest.mark.quick
@pytest.mark.parametrize("padded", [False, True])
def test_a_layer_at_128k_tokens_makes_two_attention_calls_for_each_rank(padded):
    length, group = 1 << 17, Nowhere()
    (zigzag,) = TPStrategy.of(Layout(cp=8)).stream((1, length, 1)).shards
    positions = tuple(spans(zigzag.array == rank) for rank in range(8))
    ring = Ring(group, positions[group.index], positions)
    # Fake tensors have no values, so this also fails if the host reads one.
    with FakeTensorMode(), Calls() as calls:
        operands = [
            torch.empty(1, heads, length // 8, 128, dtype=torch.bfloat16, requires_grad=True)
            for heads in (32, 8, 8)
        ]
        mask = torch.empty(1, 1, length // 8, length, dtype=torch.bool) if padded else None
        ring_attention(ring, *operands, mask, not padded, 1.0, 0.0, 0).sum().backward()
    assert (calls.fused, calls.counts["bmm"], group.batches) == (16, 0, 16)
    assert calls.counts.total() - calls.counts["device"] < 2000

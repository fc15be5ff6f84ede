"""Allow and deny lists, and the policy inside nested control flow."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from isotrain import Engine, InputError, IsotrainWarning
from tests.harness import DEVICE, on_device, run_ranks
from tests.precision.cases import Block, Net, assert_near, batches, loss_of, train

BF16, FP32 = torch.bfloat16, torch.float32


class Kernels(TorchDispatchMode):
    """The dtypes that each kernel gets, forward and backward."""

    def __init__(self):
        super().__init__()
        self.dtypes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            self.dtypes.setdefault(func.overloadpacket.__name__, set()).add(args[0].dtype)
        return func(*args, **(kwargs or {}))


def output_dtypes(precision):
    model, seen = Net(), {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda _, __, y, name=name: seen.update({name: y.dtype}))
    Engine(precision=precision).prepare(model)(torch.ones(2, 5, device=DEVICE))
    return {name for name, dtype in seen.items() if dtype == FP32}


@pytest.mark.quick
@pytest.mark.parametrize("level", ["bf16", "bf16,weights=half"])
@pytest.mark.parametrize(
    ("lists", "wide"),
    [
        ("deny=head", {"head"}),
        ("deny=up", {"blocks.0.up", "blocks.1.up"}),
        ("deny=blocks.1", {"blocks.1.up", "blocks.1.down"}),
        ("deny=blocks,allow=blocks.*.down", {"blocks.0.up", "blocks.1.up"}),
        ("deny=blocks,allow=blocks.0", {"blocks.1.up", "blocks.1.down"}),
    ],
)
def test_modules(level, lists, wide):
    assert output_dtypes(f"{level},{lists}") == wide


def test_denying_everything_gives_float32s_numbers():
    expected = train(Engine())
    for precision in ("bf16,deny=*", "bf16,weights=half,deny=*", "bf16,deny=linear"):
        assert_near(train(Engine(precision=precision)), expected, 1e-6, precision)


class Recomputed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize(("layout", "block"), [("recompute=full", Block), ("micro=1", Recomputed)])
def test_operators_forward_backward_and_recomputed(layout, block):
    engine = Engine(layout, "bf16,deny=gelu,allow=cross_entropy")
    model, (x, y) = engine.prepare(Net(block)), on_device(next(iter(batches())))
    with Kernels() as kernels:
        with engine.autocast():
            loss = F.cross_entropy(model(x), y)
        engine.backward(loss)
    assert kernels.dtypes["gelu"] == kernels.dtypes["gelu_backward"] == {FP32}
    assert kernels.dtypes["nll_loss_forward"] == kernels.dtypes["mm"] == {BF16}


def test_a_listed_batch_norm_still_updates_its_statistics():
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))
    Engine(precision="bf16,allow=batch_norm").prepare(model)(torch.randn(8, 5, device=DEVICE))
    assert model[1].running_mean.abs().min() > 0


def test_blocks_with_different_policies_in_a_pipeline():
    precision = "bf16,deny=blocks.1"
    for found in run_ranks(lambda: train(Engine("pp=2", precision)), 2):
        assert_near(found, train(Engine(precision=precision)), 1e-6)


def test_mistakes():
    with pytest.raises(InputError, match=r"'blocks.0.up' is in both allow and deny"):
        Engine(precision="bf16,allow=up,deny=blocks.0.*").prepare(Net())
    model = Engine(precision="bf16,deny=haed").prepare(Net())
    with pytest.raises(InputError, match=r"deny=haed .* Did you mean 'head'"):
        model(torch.ones(1, 5, device=DEVICE))


class Looping(nn.Module):
    """A branch inside a loop. With `traced` off, the same in Python's own control flow."""

    def __init__(self, traced):
        super().__init__()
        self.even, self.odd, self._traced = nn.Linear(16, 16), nn.Linear(16, 16), traced

    def forward(self, x):
        def body(turn, x):
            branches = (lambda x: self.even(x).tanh().half(), lambda x: self.odd(x).sin().half())
            if self._traced:
                return turn + 1, torch.cond(turn % 2 == 0, *branches, (x,))
            return turn + 1, branches[turn % 2](x)

        if self._traced:
            return torch.while_loop(lambda turn, _: turn < 2, body, (torch.tensor(0), x))[1]
        return body(*body(0, x))[1]


def looping(traced):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), Looping(traced), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("layout", "lists"), [("recompute=full", ""), ("dp=2,recompute=full", ",deny=odd")]
)
def test_fp16_holds_in_a_cond_in_a_while_loop_in_a_recomputed_block(layout, lists):
    def case(traced):
        engine = Engine(layout, f"fp16,initial_scale=256{lists}")
        return train(engine, lambda: looping(traced), loss_of, lambda: batches(1))

    found, expected = run_ranks(lambda: (case(True), case(False)), 2 if "dp" in layout else 1)[0]
    assert_near(found, expected, 1e-6)


def test_operator_entries_say_that_they_stop_at_control_flow():
    model = Engine(precision="fp16,deny=tanh").prepare(looping(traced=True))
    with pytest.warns(IsotrainWarning, match=r"\(tanh\) do not reach inside"), torch.no_grad():
        model(torch.ones(1, 5, device=DEVICE))

import pytest
import torch
from torch.utils.data import DataLoader

from isotrain import InputError, models
from isotrain.optim import LAMB, LARS
from tests.harness import PlainPyTorch, assert_close, run_engine, weights


class Published(torch.optim.Optimizer):
    """The papers' algorithms, line by line, one tensor at a time."""

    def __init__(self, groups, name, **settings):
        super().__init__(groups, {"adapt": True, **settings})
        self.rule = getattr(self, name)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                if w.grad is not None:
                    self.rule(w, w.grad, self.state[w], **group)

    @staticmethod
    def LAMB(w, g, state, lr, betas, eps, weight_decay, adapt, **_):
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
        v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g**2
        r = (m / (1 - betas[0] ** t)) / ((v / (1 - betas[1] ** t)).sqrt() + eps)
        u = r + weight_decay * w
        w -= lr * (w.norm() / u.norm() if adapt and w.any() and u.any() else 1) * u

    @staticmethod
    def LARS(w, g, state, lr, momentum, weight_decay, trust_coefficient, adapt, **_):
        local = trust_coefficient * w.norm() / (g.norm() + weight_decay * w.norm())
        local = local if adapt and w.any() and g.any() else 1
        state["v"] = momentum * state.get("v", 0) + lr * local * (g + weight_decay * w)
        w -= state["v"]


SETTINGS = {
    LAMB: {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1},
    LARS: {"lr": 0.5, "momentum": 0.8, "weight_decay": 0.1, "trust_coefficient": 0.05},
}


def train(engine, published=False):
    results = {}
    for kind, settings in SETTINGS.items():
        torch.manual_seed(0)
        model = models.build("gpt2-nano", depth=2).double()
        model.norm.weight.requires_grad_(False)
        # The norms' biases start at zero, where the ratio is undefined.
        plain = list(model.blocks[0].mlp.parameters())
        rest = [p for p in model.parameters() if all(p is not other for other in plain)]
        groups = [{"params": rest}, {"params": plain, "adapt": False, "weight_decay": 0.0}]
        optimizer = Published(groups, kind.__name__, **settings) if published else None
        loader = DataLoader(torch.randint(67, (18, 8)), batch_size=6)
        model, optimizer, loader = engine.prepare(
            model, optimizer or kind(groups, **settings), loader
        )
        for tokens in loader:
            engine.backward(model(tokens, tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        results[kind.__name__] = weights(model)
    return results, optimizer


@pytest.fixture(scope="module")
def expected():
    return train(PlainPyTorch(), published=True)[0]


@pytest.mark.quick
def test_one_process_follows_the_published_formulas(expected):
    assert_close(train(PlainPyTorch())[0], expected)


@pytest.mark.parametrize("layout", ["dp=3", "dp=2,zero=3", "dp=2,tp=2,zero=2", "pp=2"])
def test_sharded_follows_the_published_formulas(expected, layout):
    def case(engine):
        results, optimizer = train(engine)
        buffers = [state["momentum_buffer"] for state in optimizer.state.values()]
        held = sum((b.to_local() if hasattr(b, "to_local") else b).numel() for b in buffers)
        return results, held

    whole = sum(p.numel() for p in models.build("gpt2-nano", depth=2).parameters())
    for results, held in run_engine(case, layout):
        assert_close(results, expected)
        assert held < 0.65 * whole


@pytest.mark.parametrize("kind", SETTINGS)
def test_state_dict_resumes_with_mixed_dtypes(kind):
    def run(restart):
        torch.manual_seed(0)
        tensors = [torch.randn(4, dtype=d).requires_grad_() for d in (torch.float32, torch.float64)]
        optimizer = kind(tensors, **SETTINGS[kind])
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda: sum(tensor.sin().sum() for tensor in tensors).backward())
            if restart:
                state, optimizer = optimizer.state_dict(), kind(tensors)
                optimizer.load_state_dict(state)
        return tensors

    assert_close(run(restart=True), run(restart=False), 0)


def test_mistakes_are_named():
    embedding = torch.nn.Embedding(3, 2, sparse=True)
    with pytest.raises(InputError, match="betas"):
        LAMB(embedding.parameters(), betas=(0.9, 1.0))
    with pytest.raises(InputError, match="lr=-1"):
        LARS([{"params": embedding.parameters(), "lr": -1}])
    embedding(torch.tensor([0])).sum().backward()
    with pytest.raises(InputError, match="sparse"):
        LAMB(embedding.parameters()).step()

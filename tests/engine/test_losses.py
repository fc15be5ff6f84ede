import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from isotrain import Engine
from tests.cases import STAGES, classify, mlp, sgd, table, training
from tests.harness import (
    DEVICE,
    PlainPyTorch,
    RankFailure,
    assert_same,
    expecting_warning,
    gradients,
    on_device,
    run_engine,
    run_ranks,
    weights,
)

CLASSES = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def hidden_labels(y):
    return y.masked_fill(y == 0, -100)


def signs(y):
    return (y > 0).double() * 2 - 1


def ctc(out, x, y, reduction):
    frames = torch.stack([out, out * 2, -out, out + 1]).log_softmax(-1)
    targets = torch.stack([y.clamp(min=1), 3 - y.clamp(min=1)], 1)
    return F.ctc_loss(frames, targets, torch.full_like(y, 4), 1 + y % 2, reduction=reduction)


FUNCTIONAL = {
    "binary_cross_entropy": lambda o, x, y: (o.sigmoid(), x[:, :3].sigmoid()),
    "binary_cross_entropy_with_logits": lambda o, x, y: (o, x[:, :3].sigmoid()),
    "cosine_embedding_loss": lambda o, x, y: (o, x[:, :3], signs(y)),
    "cross_entropy": lambda o, x, y: (o, hidden_labels(y), on_device(CLASSES)),
    "gaussian_nll_loss": lambda o, x, y: (o, x[:, :3], o.exp()),
    "hinge_embedding_loss": lambda o, x, y: (o[:, 0], signs(y)),
    "huber_loss": lambda o, x, y: (o, x[:, :3]),
    "kl_div": lambda o, x, y: (o.log_softmax(1), x[:, :3].softmax(1)),
    "l1_loss": lambda o, x, y: (o, x[:, :3]),
    "margin_ranking_loss": lambda o, x, y: (o[:, 0], o[:, 1], signs(y)),
    "mse_loss": lambda o, x, y: (o, x[:, :3]),
    "multi_margin_loss": lambda o, x, y: (o, y),
    "multilabel_margin_loss": lambda o, x, y: (o, torch.stack([y, y * 0 - 1, y], 1)),
    "multilabel_soft_margin_loss": lambda o, x, y: (o, (x[:, :3] > 0).double()),
    "nll_loss": lambda o, x, y: (o.log_softmax(1), hidden_labels(y)),
    "poisson_nll_loss": lambda o, x, y: (o, x[:, :3].abs()),
    "smooth_l1_loss": lambda o, x, y: (o, x[:, :3]),
    "soft_margin_loss": lambda o, x, y: (o[:, 0], signs(y)),
    "triplet_margin_loss": lambda o, x, y: (o, x[:, :3], x[:, 2:]),
    "triplet_margin_with_distance_loss": lambda o, x, y: (o, x[:, :3], x[:, 2:]),
}


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_functional_loss(reduction):
    def one(function):
        def loss(model, batch):
            return function(model(batch[0]), *batch) * 0.1

        return training(loss=loss, epochs=1)

    functions = {
        name: lambda *a, name=name: getattr(F, name)(*FUNCTIONAL[name](*a), reduction=reduction)
        for name in FUNCTIONAL
    }
    functions["ctc"] = lambda *a: ctc(*a, reduction)
    assert_same(lambda engine: {n: one(f)(engine) for n, f in functions.items()}, "dp=3")


def in_place(model, batch):
    out = model(batch[0])
    loss = F.cross_entropy(out, hidden_labels(batch[1]).masked_fill(batch[0][:, 0] > 5, 1))
    loss += 0.3 * out.square().mean()
    loss /= 2
    return loss


def optional_term(model, batch):
    out, chosen = model(batch[0]), batch[0][:, 0] > 1
    loss = F.cross_entropy(out, batch[1])
    return loss + out[chosen].square().mean() if chosen.any() else loss


def penalty(model):
    return 0.01 * sum(p.square().sum() for p in model.parameters())


def masked_mean(model, batch):
    mask = batch[0][:, 0] > -0.5
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * mask).sum() / mask.sum()


FORMS = {
    "smoothing": lambda m, b: F.cross_entropy(
        m(b[0]), b[1], on_device(CLASSES), label_smoothing=0.1
    ),
    "probabilities": lambda m, b: F.cross_entropy(m(b[0]), b[0][:, :3].softmax(1)),
    "batchmean": lambda m, b: F.kl_div(m(b[0]), b[0][:, :3].softmax(1), reduction="batchmean"),
    "weighted": lambda m, b: F.mse_loss(m(b[0]), b[0][:, :3], weight=b[0][:, 2:].abs()),
    "weighted l1": lambda m, b: F.l1_loss(m(b[0]), b[0][:, :3], weight=b[0][:, 2:].abs()),
    "module": lambda m, b: torch.nn.MSELoss()(m(b[0]), b[0][:, :3]),
    "none then mean": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="none").mean(),
    "sum and mean": lambda m, b: classify(m, b) + 0.01 * m(b[0]).abs().sum(),
    "denominators": lambda m, b: classify(m, b) + m(b[0])[b[0][:, :3] > -0.3].square().mean(),
    "root of a mean": lambda m, b: F.mse_loss(m(b[0]), b[0][:, :3]).sqrt(),
    "norm": lambda m, b: (m(b[0]) - b[0][:, :3]).norm() * 0.1,
    "stacked": lambda m, b: torch.stack([classify(m, b), m(b[0]).square().mean()]).sum(),
    "penalty": lambda m, b: classify(m, b) + penalty(m),
    "sum and penalty": lambda m, b: 0.02 * m(b[0]).square().sum() + penalty(m),
    "new tensor": lambda m, b: b[0].new_zeros(()) + penalty(m).type_as(b[0]) + classify(m, b),
    "fused": lambda m, b: F.linear_cross_entropy(
        m(b[0]), b[0].new_tensor([[1, 2, 3]] * 3).tril(), b[1]
    ),
    "masked mean": masked_mean,
    "covariance": lambda m, b: ((out := m(b[0])).T @ out).square().mean() * 0.01,
    "as many classes as rows": lambda m, b: m(b[0]).repeat(1, 2)[:, :4].mean(0).square().sum(),
    "in place": in_place,
    "optional term": optional_term,
}
if not hasattr(F, "linear_cross_entropy"):  # torch 2.11 lacks it.
    del FORMS["fused"]


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_loss(name):
    assert_same(training(loss=FORMS[name], data=lambda: table(21)), *STAGES)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "optional term"])
def test_forms_of_loss_in_micro_batches(name):
    case = training(loss=FORMS[name], data=lambda: table(21), plain=False, epochs=1)
    assert_same(case, "micro=3", "dp=2,micro=2", "dp=2,micro=5,zero=3")


@pytest.mark.quick
@pytest.mark.parametrize("plain", [True, False])
def test_a_rank_or_micro_batch_with_no_labelled_row(plain):
    def data():
        x, y = table(8).tensors
        return DataLoader(TensorDataset(x, y.index_fill(0, torch.arange(6), -100)), 8)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)

    case = training(loss=loss, data=data, plain=plain)
    assert_same(case, *(layout + ("" if plain else ",micro=2") for layout in STAGES))


def test_a_mean_by_a_python_number_is_right_and_says_so_once():
    case = training(loss=lambda m, b: m(b[0]).square().sum() / len(b[0]), data=lambda: table(21))
    assert_same(expecting_warning(case, "weight="), "dp=2")


def by_task(model, batch):
    out, loss = model(batch[0]), 0
    for task in range(3):
        if (batch[1] == task).any():
            loss = loss + out[batch[1] == task, task].square().mean()
    return loss


@pytest.mark.parametrize(
    ("loss", "pattern"),
    [
        (lambda m, b: m(b[0]).max(), "takes max over this rank's rows"),
        (lambda m, b: m(b[0]).std(0).mean(), "takes std over this rank's rows"),
        (lambda m, b: m(b[0])[:, 0].topk(2).values.mean(), "takes topk"),
        (lambda m, b: m(b[0] + b[0][torch.randperm(len(b[0]))]).mean(), "by position"),
        (lambda m, b: m(b[0]).square().sum() / (2 * len(b[0])), "taken as a constant"),
        (lambda m, b: 1 / len(b[0]) * m(b[0]).square().sum(), "taken as a constant"),
        (by_task, "cannot be matched"),
        (lambda m, b: (m(b[0]) - m(b[0]).mean()).square().mean(), "to the rows again"),
        (lambda m, b: sum(row.square().mean() for row in m(b[0])), "by position"),
    ],
)
def test_a_loss_that_cannot_be_exact_warns_once(loss, pattern):
    run_engine(
        expecting_warning(training(loss=loss, data=lambda: table(16), batch_size=8), pattern),
        "dp=2",
    )


def dice(out, y):
    """With the classes first and the rows flattened, as 3D U-Nets have it."""
    scores, truth = (t.transpose(0, 1).reshape(3, -1) for t in (out.softmax(1), F.one_hot(y, 3)))
    return 1 - (2 * (scores * truth).sum(-1) / (scores + truth).sum(-1)).mean()


@pytest.mark.parametrize("plain", [True, False])
def test_rows_are_followed_to_any_dimension(plain):
    def loss(model, batch):
        out = model(batch[0])
        stacked = torch.stack([out, out.tanh()]).square().sum((1, 2)).mean()
        as_many_classes_as_rows = out.softmax(1).mean(0).square().sum()
        chosen = out[batch[0][:, 0] > -1].mean(0).square().sum()
        by_task = out[None].permute(2, 0, 1)[..., 0, :].exp().mean(1).sqrt().sum()
        return dice(out, batch[1]) + 0.01 * stacked + as_many_classes_as_rows + chosen + by_task

    case = training(loss=loss, data=lambda: table(17), batch_size=6, plain=plain, epochs=1)
    assert_same(case, "dp=2" if plain else "dp=2,micro=2")


def test_one_row_is_not_taken_for_a_neighbouring_dimension():
    def loss(model, batch):
        out = model(batch[0])
        views, rows = torch.stack([out, out.tanh()]), len(out)
        pixels = torch.stack([out, out.cos()], 1).view(rows, 2, 3, 1) + torch.arange(
            2, device=DEVICE
        )
        parts = [
            views.view(-1, 3).sum(np.int64(1)),
            views.flatten(0, 1).log_softmax(1) @ torch.ones(3, 2, dtype=out.dtype, device=DEVICE),
            views.view(2 * rows, 3).norm(dim=1),
            views.flatten(1).mean(1),
            torch.stack([out, out.tanh()]).flatten(1).sum(1),
            out[None][-1],
            out[None].squeeze(0).mean(0),
            pixels.transpose(0, 1).flatten(1).mean(1),
        ]
        return sum(part.sin().mean() for part in parts)

    # Two rows and one, and then one row on each rank.
    assert_same(training(loss=loss, data=lambda: table(5), batch_size=3, epochs=1), "dp=2")


def test_a_reshape_that_hides_where_one_row_went_warns():
    def loss(model, batch):
        return model(batch[0]).view(1, len(batch[0]), 3).sum(0).sin().mean()

    with pytest.raises(RankFailure, match="either could be a single row"):
        run_engine(training(loss=loss, batch_size=2), "dp=2")


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = torch.nn.LSTM(1, 3, 2, batch_first=True).double()
        self.attention = torch.nn.MultiheadAttention(3, 1).double()

    def forward(self, x):
        out, (state, _) = self.lstm(x[..., None])
        steps = out.transpose(0, 1)[:2]
        return state, self.attention(steps, steps, steps)[0]


def test_as_many_steps_or_layers_as_rows():
    def of_outputs(model, batch):
        state, steps = model(batch[0])
        heads = torch.baddbmm(state[:1], state[-1].expand(3, -1, -1), state.new_ones(3, 3, 3))
        pooled = state.transpose(0, 1).sum(1) + steps.transpose(0, 1).mean(1)
        return pooled.square().mean() + heads.mean((1, 2)).square().sum()

    def sequence_first():
        rows = torch.randn(8, 2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        return DataLoader(rows, 4, collate_fn=lambda some: torch.stack(some, 1))

    cases = [
        training(Recurrent, of_outputs, lambda: table(7), batch_size=4, epochs=1),
        training(loss=lambda m, x: m(x).mean(0).square().mean(), data=sequence_first, epochs=1),
    ]
    assert_same(lambda engine: [case(engine) for case in cases], "dp=2")


def test_rows_that_meet_each_other_warn():
    meetings = [
        (lambda out: out @ out.T, "with each other"),
        (lambda out: F.linear(out, out), "with each other"),
        (lambda out: torch.einsum("id,jd->ij", out, out), "with each other"),
        (lambda out: torch.cdist(out, -out), "with each other"),
        (lambda out: out[:, None] - out[None], "with each other"),
        (lambda out: F.cosine_similarity(out[:, None], out[None], dim=-1), "with each other"),
        (lambda out: out + out.flip(0), "takes flip"),
        (lambda out: out + out.roll(1, 0), "takes roll"),
        (lambda out: out + out[torch.randperm(len(out))], "by position"),
        (
            lambda out: out + out.index_select(0, torch.randperm(len(out), device=DEVICE)),
            "by position",
        ),
        (lambda out: out.view(-1).topk(2).values, "takes topk"),
        (lambda out: out - out.mean(0), "to the rows again"),
        (lambda out: F.pad(out, (0, 5000)).mean(0), "more than 4096 values"),
    ]

    def check():
        for meet, pattern in meetings:
            case = training(
                loss=lambda m, b, meet=meet: meet(m(b[0]).tanh()).square().mean(),
                data=lambda: table(4),
                epochs=1,
            )
            expecting_warning(case, pattern)(Engine("dp=2"))

    run_ranks(check, 2)


def test_a_count_from_gather_is_global_but_not_inside_a_micro_batch():
    def case(engine):
        def loss(model, batch):
            return model(batch[0]).square().sum() / engine.gather(batch[1] > 0).sum().clamp(min=4)

        return training(loss=loss, data=lambda: table(8), batch_size=8, plain=False)(engine)

    assert_same(case, "dp=2")
    with pytest.raises(RankFailure, match="covers that part of the batch only"):
        run_engine(case, "micro=2")


@pytest.mark.parametrize("layout", ["dp=3", "dp=2,micro=2"])
def test_weight_declares_the_count(layout):
    def case(engine):
        model = engine.prepare(mlp())
        x, y = table(6).tensors
        x[:3, 0] = -1
        for batch in engine.prepare(DataLoader(TensorDataset(x, y), 6)):
            loss = engine.forward_backward(
                lambda part: (masked_mean(model, part), (part[0][:, 0] > -0.5).sum()), batch
            )
        return loss, gradients(model)

    assert_same(case, layout)


@pytest.mark.parametrize("sync", [True, False])
def test_accumulation_by_hand(sync):
    def case(engine):
        model = mlp()
        loader = DataLoader(table(), 5)
        model, optimizer, loader = engine.prepare(model, sgd(model.parameters()), loader)
        for number, batch in enumerate(loader, 1):
            with engine.no_sync() if not sync and number % 3 else torch.enable_grad():
                engine.backward(classify(model, batch) / 3)
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none=sync)
        return gradients(model), weights(model)

    assert_same(case, *STAGES)


def test_in_batch_negatives():
    def case(engine):
        def loss(model, batch):
            queries, keys = engine.gather((model(batch[0]), model(batch[0].flip(1))))
            return F.cross_entropy(queries @ keys.T, torch.arange(len(keys), device=DEVICE))

        return training(loss=loss)(engine)

    assert_same(case, *(f"dp=3,zero={stage}" for stage in range(4)))
    with pytest.raises(RankFailure, match="other micro-batches"):
        run_engine(
            lambda e: training(loss=lambda m, b: e.gather(m(b[0])).sum(), plain=False)(e), "micro=2"
        )


def test_a_gradient_penalty():
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return classify(model, batch) + (slope.norm(dim=1) - 1).square().mean()

    assert_same(training(loss=loss), *STAGES)


def test_calling_backward_on_the_loss_is_refused():
    def case(engine):
        classify(engine.prepare(mlp()), on_device(table(4).tensors)).backward()

    with pytest.raises(RankFailure, match=r"engine\.backward\(loss\) in place of"):
        run_engine(case, "dp=2")


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    labelled=st.lists(st.booleans(), min_size=1, max_size=14).filter(any),
    batch_size=st.integers(1, 9),
    ranks=st.integers(2, 4),
    stage=st.integers(0, 3),
    micro=st.integers(1, 3),
)
def test_any_rows_masks_ranks_and_stage(labelled, batch_size, ranks, stage, micro):
    def data():
        x, y = table(len(labelled)).tensors
        return TensorDataset(x, y.masked_fill(~torch.tensor(labelled), -100))

    def case(engine):
        result = training(data=data, batch_size=batch_size, plain=False, epochs=1)(engine)
        # A batch with no label at all has a loss of NaN, in one process too.
        return {**result, "losses": torch.stack(result["losses"]).nan_to_num(-1)}

    assert_same(case, f"dp={ranks},zero={stage},micro={micro}", expected=case(PlainPyTorch()))

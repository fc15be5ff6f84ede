"""The global view inside models, in micro-batches, and beside the Engine's other features."""

import functools
import io
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import isotrain
from isotrain import IsotrainError
from tests import cases
from tests.harness import (
    DEVICE,
    PlainPyTorch,
    RankFailure,
    assert_close,
    expecting_warning,
    run_engine,
    run_ranks,
    weights,
)
from tests.harness import assert_same as assert_same_in_view
from tests.tensor.models import batch_for, build

assert_same = functools.partial(assert_same_in_view, view="global")
run_global = functools.partial(run_engine, view="global")
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
IMAGE = {**SIZES, "image_size": 8, "patch_size": 4}


def training(make, loss=cases.classify, data=cases.table, size=8, in_parts=False, **loading):
    def case(engine):
        torch.manual_seed(0)
        model, loader = make(), DataLoader(data(), size, **loading)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model, optimizer, loader = engine.prepare(model, optimizer, loader)
        losses = []
        for batch in loader:
            if in_parts:
                value = engine.forward_backward(lambda part: loss(model, part), batch)
            else:
                (value := loss(model, batch)).backward()
            losses.append(value.item())
            optimizer.step()
            optimizer.zero_grad()
        return losses, weights(model)

    return case


def around(*middle):
    return lambda: nn.Sequential(nn.Linear(5, 6), *(m() for m in middle), nn.Linear(6, 3)).double()


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.codes = nn.Linear(6, 6), nn.Buffer(torch.randn(4, 6))

    def forward(self, x):
        z = self.down(x)
        chosen = F.one_hot(torch.cdist(z, self.codes).argmin(1), 4).to(z)
        nearest = chosen @ self.codes
        self.codes.data.mul_(0.8).add_(chosen.T @ z.detach(), alpha=0.05)
        return z + (nearest - z).detach()


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(6)), False

    def forward(self, x):
        if not self.ready:
            self.shift.data.sub_(x.mean(0).detach())
            self.ready = True
        return x + self.shift


class Scaled(nn.Linear):
    """By the batch's size, and by each row's place."""

    def __init__(self):
        super().__init__(6, 6)
        self.by_place = nn.Buffer(torch.rand(8, 1))

    def forward(self, x):
        return super().forward(x) * self.by_place[: len(x)] / len(x) ** 0.5


class Remembering(nn.Module):
    """Its state is sized by the script's batch size, and is carried from batch to batch."""

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(6, 6), nn.Buffer(torch.zeros(8, 6))

    def forward(self, x):
        x = self.cell(x, self.state)
        self.state = x.detach()
        return x


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.bias.data.mul_(0.9)
        return super().forward(x) / self.calls


BLOCKS = (Codebook, ActNorm, Scaled, Remembering, Counting, lambda: nn.BatchNorm1d(6))


def test_blocks_that_look_at_the_whole_batch():
    case = training(around(*BLOCKS), data=lambda: cases.table(48))
    assert_same(case, "dp=2", "dp=2,zero=3", "dp=3", "dp=2,tp=2")


def rows_of(model, count=5):
    data = batch_for(model, rows=count, padded=True)
    return [{key: column[row] for key, column in data.items()} for row in range(count)]


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize(
    "layout",
    ["dp=2", "dp=3,zero=3,recompute=full", "dp=2,tp=2", "dp=2,cp=2", "dp=2,pp=2,micro=2"],
)
def test_the_zoo_and_transformers(layout):
    names = ["gpt2-nano", "vit-nano", "moe-nano", "bert", "llama", "gpt2", "mixtral"]

    def case(engine):
        models = {name: build(name).train() for name in names}
        return {
            name: training(lambda m=model: m, own_loss, lambda m=model: rows_of(m, 7), 4)(engine)
            for name, model in models.items()
        }

    assert_same(case, layout, tolerance=1e-5)


def test_experts_with_a_capacity_and_with_a_router_loss():
    def make(name, **changes):
        return training(
            lambda: build(name, **changes), own_loss, lambda: rows_of(build(name), 8), 4
        )

    def with_router_loss(model, batch):
        return model(**batch, output_router_logits=True).loss

    mixtral = training(
        lambda: build("mixtral"), with_router_loss, lambda: rows_of(build("mixtral"))
    )
    for case in (make("moe-nano", capacity_factor=0.8), mixtral):
        assert_same(case, "dp=2", "dp=2,ep=2", tolerance=1e-5)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_models_own_contrastive_loss(family):
    import transformers

    def make():
        config = getattr(transformers, f"{family}Config")(text_config=TEXT, vision_config=IMAGE)
        return getattr(transformers, f"{family}Model")(config).double()

    def data():
        pairs = zip(torch.randn(12, 3, 8, 8).double(), torch.randint(3, 63, (12, 5)), strict=True)
        return [{"pixel_values": image, "input_ids": text} for image, text in pairs]

    case = training(make, lambda model, batch: model(**batch, return_loss=True).loss, data, 6)
    assert_same(case, "dp=2", "dp=2,zero=3", tolerance=1e-6)


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "dp=2,tp=2", "dp=2,pp=2", "pp=2"])
def test_generate_gives_the_references_padded_tokens(layout):
    def case(engine):
        model = cases.llama(initializer_range=0.3).double().eval()
        prompts = DataLoader(torch.randint(3, 60, (5, 3)), 5)
        model, prompts = engine.prepare(model, prompts)
        options = {"max_new_tokens": 6, "eos_token_id": [*range(1, 15)], "pad_token_id": 0}
        ways = [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}]
        return [model.generate(ids, **options, **way).tolist() for ids in prompts for way in ways]

    assert_same(case, layout)


def masked_mean(model, batch):
    each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    weight = torch.arange(len(each), device=DEVICE) + torch.rand(len(each), device=DEVICE)
    return (each * weight).sum() / len(each) + each[batch[1] > 0].mean().sqrt()


def test_micro_batches_see_the_global_shapes():
    case = training(around(nn.Tanh), masked_mean, in_parts=True)
    assert_same(case, "micro=3", "dp=2,micro=2", "dp=2,pp=2,micro=2")


def test_a_count_that_the_loop_passes_to_the_model_is_the_global_batchs():
    def counted(engine):
        model = build("llama")

        def loss(model, batch):
            return model(**batch, num_items_in_batch=64).loss

        def collate(rows):
            return torch.utils.data.default_collate(rows)

        data = functools.partial(rows_of, model, 8)
        return training(lambda: model, loss, data, 4, True, collate_fn=collate)(engine)

    assert_same(counted, "dp=2,micro=2", "dp=2,pp=2", tolerance=1e-5)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda m, b: torch.sub(*m(b[0]).chunk(2)).mean(), "chunk needs the rows of the whole"),
        (lambda m, b: ((z := m(b[0])) - z.mean(0)).norm(), "sub, which is given a sum or mean"),
        (lambda m, b: (z := m(b[0]).mean()) * z.item(), r"reading a value \(item\)"),
    ],
)
def test_rows_that_meet_across_micro_batches_are_refused_by_line(loss, cause):
    with pytest.raises(RankFailure, match=rf"IsotrainError: At \S+:\d+, {cause}.*micro=1"):
        run_global(training(around(), loss, in_parts=True), "dp=2,micro=2")


def test_a_model_that_mixes_rows_is_refused_in_a_pipeline():
    with pytest.raises(RankFailure, match=r"IsotrainError: .*leave out micro and pp"):
        run_global(training(around(ActNorm)), "dp=2,pp=2")


def test_blocks_see_their_own_rows_and_no_logits_are_gathered():
    def case(engine):
        model, seen = build("llama"), []
        forward = type(model.model.layers[0].mlp).forward
        # A hook would make the block show the global batch.
        type(model.model.layers[0].mlp).forward = lambda m, x: seen.append(len(x)) or forward(m, x)
        model, loader = engine.prepare(model, DataLoader(rows_of(model, 24), 8))
        gathered, all_gather = [], engine.mesh.data.all_gather
        engine.mesh.data.all_gather = lambda whole, *rest: (
            gathered.append(whole.nbytes) or all_gather(whole, *rest)
        )
        for batch in loader:
            # Mixed in Python, and so whole on every rank.
            mixed = {key: torch.tensor(x.tolist()[::-1]).to(x.device) for key, x in batch.items()}
            seen.clear(), gathered.clear()
            for each in (batch, mixed):
                output = model(**each)
                (output.logits.argmax(-1) == each["labels"]).float().mean().item()
                output.loss.backward()
        return seen, sum(gathered)

    for seen, gathered in run_global(case, "dp=2,zero=0"):
        assert seen == [4] * 4
        # One flag a rank, for whether any row is padded.
        assert gathered <= 8


def test_a_large_gather_is_logged_once_and_a_replicated_model_warns():
    def case(engine):
        records = []
        logging.getLogger("isotrain").addFilter(lambda record: records.append(record.getMessage()))
        layers = nn.Linear(1 << 14, 2), nn.Tanh(), nn.Linear(2, 2)
        model = engine.prepare(nn.Sequential(*layers))
        loader = engine.prepare(DataLoader(torch.randn(16, 1 << 14), 8))
        for x in loader:
            model(x.cumsum(0)[None])
        return records

    class Whole(nn.Linear):
        def forward(self, x):
            return super().forward(x.cumsum(0))

    def replicated(engine):
        engine.prepare(Whole(2, 2))(torch.ones(4, 2, device=DEVICE))

    first, second = run_global(case, "dp=2")
    assert len(first) == 1 and not second
    assert first[0].startswith("cumsum at ") and "(8, 16384) (0.5 MB)" in first[0]
    run_global(expecting_warning(replicated, "every rank ran Whole on the whole batch"), "dp=2")


def test_one_rank_may_read_scalars_alone_and_gets_an_error_for_rows():
    def case(engine, read):
        model, loader = engine.prepare(around()(), DataLoader(cases.table(), 8))
        x, y = next(iter(loader))
        loss, unread = F.cross_entropy(out := model(x), y), model(x)
        engine.print(out, file=io.StringIO())
        seen = read(loss, unread) if engine.is_main_process else None
        engine.wait_for_everyone()
        return seen

    def scalar(engine):
        torch.manual_seed(0)
        return case(engine, lambda loss, out: (loss.item(), f"{loss:.4f}", len(out)))

    plain = type("Plain", (PlainPyTorch,), {})
    plain.print = plain.wait_for_everyone = lambda *_, **__: None
    assert run_global(scalar, "dp=2")[0] == pytest.approx(scalar(plain()))
    with pytest.raises(RankFailure, match=r"different calls:\n.*reading on the global batch's"):
        run_global(lambda engine: case(engine, lambda _, out: out.tolist()), "dp=2")


@pytest.mark.parametrize("layout", ["dp=1", "tp=2", "dp=2"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_gives_what_the_local_view_does(layout, precision):
    def case(engine):
        model = build("gpt2-nano").float()
        model, loader = engine.prepare(model, DataLoader(rows_of(model, 8), 4))
        optimizer = engine.prepare(torch.optim.SGD(model.parameters(), lr=0.1))
        for batch in loader:
            loss = model(**batch).loss
            loss.backward() if engine._view == "global" else engine.backward(loss)
            optimizer.step()
        return weights(model)

    def both():
        return [case(isotrain.Engine(layout, precision, view=view)) for view in ("local", "global")]

    for local, whole in run_ranks(both, isotrain.Layout.parse(layout).processes):
        assert_close(whole, local, 1e-4)


def test_exact_random_gives_the_same_numbers_in_every_layout():
    class Noisy(nn.Linear):
        def forward(self, x):
            keep = x.new_empty(len(x), 1).bernoulli_(0.8)
            return F.dropout(super().forward(x), 0.2) * keep + torch.randn(x.shape, device=x.device)

    case = training(around(lambda: Noisy(6, 6)), in_parts=True)
    (alone,) = run_global(case, "dp=1", exact_random=True)
    assert_same(case, "dp=2", "micro=2", "pp=2", "dp=3", expected=alone, exact_random=True)


@pytest.mark.cpu
def test_compiled_code():
    def centered(out, y):
        return F.cross_entropy(out - out.mean(0), y, reduction="sum") / len(y)

    def case(engine):
        compiled = functools.partial(torch.compile, backend="aot_eager")
        make, loss = around(nn.Tanh, Scaled), compiled(centered)
        return training(lambda: compiled(make()), lambda m, b: loss(m(b[0]), b[1]))(engine)

    assert_same(case, "dp=2")
    assert_same(training(around(nn.Tanh)), "dp=2", compile=True)


def test_what_it_cannot_follow_is_refused():
    def case(engine):
        for x, _ in engine.prepare(DataLoader(cases.table(), 8)):
            for call in (x.data_ptr, functools.partial(torch.vmap(torch.sum), x)):
                with pytest.raises(IsotrainError, match=r"Pass it engine.gather\(x\)"):
                    call()
            assert torch.vmap(torch.sum)(engine.gather(x)).shape == (len(x),)

    run_global(case, "dp=2")


def test_state_that_holds_rows_resumes_in_another_layout(tmp_path):
    class Carried:
        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    def case(engine, stop=None):
        torch.manual_seed(0)
        model, carried = around(Remembering)(), Carried()
        carried.last = torch.zeros(8, 3, dtype=torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(TensorDataset(*cases.table(32).tensors), 8)
        model, optimizer, loader = engine.prepare(model, optimizer, loader)
        if isinstance(engine, isotrain.Engine):
            engine.register_for_checkpointing(carried)
            engine.load_state(tmp_path, missing_ok=True)
        for x, y in loader:
            F.cross_entropy((out := model(x)) + carried.last.to(x), y).backward()
            carried.last = out.detach()
            optimizer.step()
            optimizer.zero_grad()
            if stop and engine.step == stop:
                return engine.save_state(tmp_path)
        return weights(model)

    run_global(lambda engine: case(engine, stop=2), "dp=2")
    assert_same(case, "dp=3")


def test_closing_restores_custom_functions():
    def case(_):
        def appliers():
            return [vars(base).get("apply") for base in torch.autograd.Function.__mro__]

        before = appliers()
        with isotrain.Engine(view="global"):
            assert appliers() != before
        assert appliers() == before

    run_engine(case, "dp=2")
    with pytest.raises(isotrain.InputError, match="give 'local' or 'global'"):
        isotrain.Engine(view="whole")

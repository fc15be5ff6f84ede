"""Any collate function gives the reference's batch, for 1/N of the work."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils import data

from isotrain import Engine, IsotrainError, IsotrainWarning
from tests.cases import mlp, table, training
from tests.harness import (
    PlainPyTorch,
    assert_close,
    assert_same,
    expecting_warning,
    on_host,
    run_ranks,
)


def sequences(count=13):
    rows = table(40).tensors[0]
    return [rows[index : index + 3 + index * 3 % 5] for index in range(count)]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(sequences())


def squared(model, x):
    # Padding counts, so the width must be the global batch's.
    return model(x).square().mean()


def pairs(model, x):
    chosen, rejected = model(x).square().mean((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def with_offsets(some):
    lengths = torch.tensor([0] + [len(x) for x in some[:-1]])
    return torch.cat(some), lengths.cumsum(0)


def bags(model, batch):
    x, offsets = batch
    entries = torch.arange(len(x), device=x.device)
    return F.embedding_bag(entries, model(x), offsets, mode="sum").square().mean()


# By name: the collate function, and a loss.
KINDS = {
    "pads": (lambda some: pad_sequence(some, True), squared),
    "time first": (pad_sequence, squared),
    "drops": (lambda some: pad_sequence([x for x in some if len(x) != 4] or some, True), squared),
    "stacks pairs": (
        lambda some: pad_sequence([*some, *(x.flip(0)[:2] for x in some)], True),
        pairs,
    ),
    "numbers its rows": (
        lambda some: {"x": pad_sequence(some, True), "place": torch.arange(len(some)), "n": 3},
        lambda m, b: (m(b["x"]).square().mean((1, 2)) * b["place"]).mean() * b["n"],
    ),
    "varying images": (
        lambda some: {"text": pad_sequence(some, True), "images": torch.cat(some)},
        lambda m, b: squared(m, b["text"]) + squared(m, b["images"]),
    ),
    "PackedSequence": (
        lambda some: pack_sequence(some, enforce_sorted=False),
        lambda m, b: m(pad_packed_sequence(b, True)[0].sum(1)).square().sum(),
    ),
    "offsets": (with_offsets, bags),
}


def case_for(kind, dataset=sequences, **options):
    collate, loss = KINDS[kind]

    def loader():
        return data.DataLoader(dataset(), 6, collate_fn=collate, **options)

    return training(loss=loss, data=loader, plain=False)


def each(cases):
    return lambda engine: {name: case(engine) for name, case in cases.items()}


@pytest.mark.parametrize("view", ["local", "global"])
def test_any_collate_function_also_from_a_stream(view):
    cases = {kind: case_for(kind, shuffle=True) for kind in KINDS}
    cases |= {f"{kind}, streamed": case_for(kind, Stream) for kind in KINDS}
    cases["workers"] = case_for("stacks pairs", shuffle=True, num_workers=1)

    def job():
        return {name: case(Engine("dp=3", view=view)) for name, case in cases.items()}

    expected = on_host(each(cases)(PlainPyTorch()))
    for result in run_ranks(job, 3):
        assert_close(result, expected)


@pytest.mark.parametrize("kind", ["stacks pairs", "varying images"])
def test_micro_batches_are_collated_from_their_own_samples(kind):
    assert_same(case_for(kind), "dp=2,micro=2")


class Counting:
    def __init__(self):
        self.loaded, self.collated = [], 0

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.ones(1 + index % 7)

    def pad(self, some):
        self.collated += len(some)
        return pad_sequence(some, True)


def test_a_rank_loads_and_collates_its_share_and_is_sent_only_its_rows():
    large = torch.ones(2**20)

    def job():
        found = []
        for view in ("local", "global"):
            engine, rows = Engine("dp=3", view=view), Counting()
            for _ in engine.prepare(data.DataLoader(rows, 16, True, collate_fn=rows.pad)):
                pass
            views = data.DataLoader(large.split(4)[:12], 6, collate_fn=list)
            assert len(list(engine.prepare(views))) == 2
            found.append((rows.loaded, rows.collated, engine.mesh.traffic["control"]))
        return found

    for by_rank in zip(*run_ranks(job, 3), strict=True):
        assert sorted(index for loaded, _, _ in by_rank for index in loaded) == [*range(96)]
        assert all(len(own) == 32 and 32 <= count <= 38 for own, count, _ in by_rank)
        assert max(sent for _, _, sent in by_rank) < 50_000


class Curriculum:
    """A collate function and a batch sampler, which the loop changes as it goes."""

    width, first = 1, 0

    def __call__(self, some):
        return pad_sequence(some, True)[:, : self.width]

    def __iter__(self):
        return ([self.first, self.first + 1 + index] for index in range(7))


def test_reading_ahead_changes_nothing():
    def case(engine):
        collate, sampler, seen = Curriculum(), Curriculum(), []
        own = torch.Generator().manual_seed(1)
        plain = data.DataLoader(sequences(), 2, collate_fn=collate)
        sampled = data.DataLoader(sequences(), batch_sampler=sampler, collate_fn=pad_sequence)
        shuffled = data.DataLoader(sequences(5), 2, True, collate_fn=pad_sequence, generator=own)
        plain, sampled, shuffled = engine.prepare(plain, sampled, shuffled)
        for step, x in enumerate(plain):
            seen.append(engine.gather(x))
            collate.width += step % 2
        for x in sampled:
            seen.append(engine.gather(x))
            sampler.first += 1 if len(seen) < 10 else 0
        return seen + [engine.gather(next(iter(shuffled))) for _ in range(3)]

    assert_same(case, "dp=3", view="global")


def test_what_cannot_be_exact_warns():
    def mixing(some):
        return {"all": torch.cat(some) - torch.cat(some).mean()}

    def counting(some, numbers=itertools.count()):  # noqa: B008
        return torch.tensor([next(numbers) for _ in some])

    def job():
        for collate, pattern in [(mixing, "collates its own samples"), (counting, "keeps state")]:
            with pytest.warns(IsotrainWarning, match=pattern):
                list(Engine().prepare(data.DataLoader(sequences(), 4, collate_fn=collate)))
        engine = Engine("dp=2,micro=2")
        loader = data.DataLoader(sequences(), 8, collate_fn=KINDS["stacks pairs"][0])
        model, loader = engine.prepare(mlp(), loader)
        with pytest.warns(IsotrainWarning, match="cannot be divided into micro-batches"):
            engine.forward_backward(lambda x: pairs(model, x), next(iter(loader)) * 2)

    run_ranks(job, 2)


def llama(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2, **options
    )
    return transformers.LlamaForCausalLM(config)


LENGTHS = [9, 2, 3, 2, 4, 3, 5, 4, 7]


def packed(parts=None, use_cache=False, plain=False):
    def case(engine):
        rows = [{"input_ids": [(7 * i + n) % 32 for i in range(n)]} for n in LENGTHS]
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        model, loader = llama(use_cache=use_cache), data.DataLoader(rows, 8, collate_fn=collate)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = engine.prepare(model, optimizer, loader)
        if parts is not None:
            model.model.embed_tokens.register_forward_pre_hook(
                lambda _, x: parts.append(x[0].size(1))
            )
        losses = []
        for batch in loader:
            if plain:
                losses.append(engine.backward(model(**batch).loss))
            else:
                losses.append(engine.forward_backward(lambda part: model(**part).loss, batch))
            optimizer.step()
            optimizer.zero_grad()
        return losses, {name: p.cpu().clone() for name, p in model.named_parameters()}

    return case


@pytest.mark.parametrize("view", ["local", "global"])
def test_a_padding_free_batch_is_divided_at_its_documents(view):
    layouts = ["dp=2", "dp=2,zero=3,micro=2", "cp=2", "pp=2,micro=3"]
    assert_same(packed(), *layouts, tolerance=1e-5, view=view)
    assert_same(packed(plain=True), "pp=2,micro=2", tolerance=1e-5, view=view)

    def tokens():
        packed(parts := [])(Engine("dp=2,micro=2", view=view))
        return parts

    first, second = run_ranks(tokens, 2)
    # The two passes that examine the model, the first batch, and then one document.
    assert first[2:] == [9, 7, 7] and second[2:] == [7, 9, 7]


def test_a_model_that_attends_across_documents_is_not_cut_apart_in_silence():
    leaking = packed(use_cache=True)
    replicated = expecting_warning(leaking, "affect each other.*every rank runs the whole")
    assert_same(replicated, "dp=2", tolerance=1e-5, view="global")

    def job():
        with pytest.warns(IsotrainWarning, match="affect each other"):
            leaking(Engine("dp=2"))
        with pytest.raises(IsotrainError, match="use_cache=False"):
            leaking(Engine("dp=2,micro=2", view="global"))

    run_ranks(job, 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(5, 4, 2, bidirectional=True).double()

    def forward(self, sequences):
        outputs, (last, _) = self.lstm(sequences)
        return outputs.data.square().mean() + last[:, 0].sum()


def test_a_recurrent_layer_runs_on_its_share_of_a_packed_sequence():
    def loader():
        return data.DataLoader(sequences(), 6, collate_fn=KINDS["PackedSequence"][0])

    case = training(Recurrent, lambda model, batch: model(batch), data=loader)
    assert_same(case, "dp=2", "dp=2,zero=3", view="global")


class Captioner(nn.Module):
    """Puts each row's images in its marked places, as vision-language models do."""

    def __init__(self):
        super().__init__()
        self.vision, self.text = mlp(), nn.Embedding(4, 5).double()
        self.blocks = nn.ModuleList(nn.Linear(5, 5).double() for _ in range(2))

    def forward(self, ids, images):
        x = self.text(ids).masked_scatter(
            (ids == 3)[..., None], self.vision(images)[:, :1].expand(-1, 5)
        )
        for block in self.blocks:
            x = block(x).tanh()
        return x.square().mean()


@pytest.mark.parametrize("view", ["local", "global"])
def test_rows_with_varying_numbers_of_images(view):
    def collate(some):
        ids = [torch.tensor([1] + [3] * len(images) + [2]) for images in some]
        return {"ids": pad_sequence(ids, True), "images": torch.cat(some)}

    def loader():
        return data.DataLoader(sequences(), 6, collate_fn=collate)

    case = training(Captioner, lambda model, batch: model(**batch), data=loader, plain=False)
    assert_same(case, "dp=2", "dp=2,micro=2", view=view)

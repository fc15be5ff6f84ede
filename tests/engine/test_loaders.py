import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from isotrain import Engine
from tests.cases import STAGES, classify, mlp, table, training
from tests.harness import PlainPyTorch, RankFailure, assert_same, run_engine, run_ranks


class Stream(data.IterableDataset):
    def __iter__(self):
        rows = table()
        worker = data.get_worker_info()
        order = torch.randperm(len(rows)).tolist() if worker is None else range(worker.id, 23, 2)
        return (rows[index] for index in order)


class Buckets:
    """Batches of uneven size, in an order that Python's generator decides."""

    def __iter__(self):
        batches = [[0], [1, 2, 3, 4, 5], [6, 7], [8, 9, 10, 11]]
        random.shuffle(batches)
        return iter(batches)


def buckets():
    random.seed(4)
    return data.DataLoader(table(), batch_sampler=Buckets())


class Batched(data.TensorDataset):
    def __getitems__(self, indexes):
        return self[indexes]


LOADERS = {
    "batched by the data set": lambda: data.DataLoader(
        Batched(*table().tensors), 7, collate_fn=tuple
    ),
    "weighted": lambda: data.DataLoader(
        table(), 5, sampler=data.WeightedRandomSampler(range(1, 24), 17)
    ),
    "own generator": lambda: data.DataLoader(
        table(), 5, True, drop_last=True, generator=torch.Generator().manual_seed(3)
    ),
    "batch sampler": buckets,
    "workers": lambda: data.DataLoader(table(), 7, True, num_workers=2),
    "persistent": lambda: data.DataLoader(table(), 7, True, num_workers=1, persistent_workers=True),
    "stream": lambda: data.DataLoader(Stream(), 7),
    "stream with workers": lambda: data.DataLoader(Stream(), 7, num_workers=2),
    "ready batches": lambda: data.DataLoader([table(9).tensors, table(2).tensors], None),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_rows_and_their_order(name):
    assert_same(training(data=LOADERS[name]), "dp=3")


@pytest.mark.quick
def test_one_process_needs_no_process_group():
    def case(engine):
        result = training()(engine)
        assert not torch.distributed.is_initialized()
        assert not torch.overrides.has_torch_function((torch.zeros(1),))
        return result

    assert_same(case, "dp=1", tolerance=0)


def test_each_rank_loads_only_its_own_rows():
    class Counting(data.Dataset):
        def __init__(self):
            self.read = []

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.read.append(index)
            return index

    def case(engine):
        rows = Counting()
        loader = engine.prepare(data.DataLoader(rows, 6))
        assert isinstance(loader, data.DataLoader) and len(loader) == 2 and loader.epoch == 0
        assert [len(batch) for batch in loader] == [3, 3] and loader.epoch == 1
        return rows.read

    assert run_engine(case, "dp=2") == [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]


@dataclasses.dataclass(frozen=True)
class Example:
    features: dict
    labels: torch.Tensor
    names: list


def as_example(samples):
    x, y = data.default_collate(samples)
    return Example({"x": x}, y, [f"class {label}" for label in y.tolist()])


def test_nests_of_tensors_strings_and_dataclasses():
    def loss(model, batch):
        assert batch.names == [f"class {label}" for label in batch.labels.tolist()]
        return classify(model, (batch.features["x"], batch.labels))

    def loader():
        return data.DataLoader(table(), 7, True, collate_fn=as_example)

    assert_same(training(loss=loss, data=loader, plain=False), "dp=3,micro=2", "dp=3,zero=3")


def test_padding_to_the_longest_row_is_that_of_the_global_batch():
    def loader():
        rows = [table(1 + index % 5).tensors[0] + index for index in range(11)]
        return data.DataLoader(rows, 4, collate_fn=lambda some: pad_sequence(some, True))

    # The mean takes in the padding, so it depends on the width.
    assert_same(training(loss=lambda m, b: m(b).square().mean(), data=loader), "dp=2")


@pytest.mark.quick
def test_evaluation_gathers_each_row_once():
    def case(engine):
        loader = data.DataLoader(table(15), 7, collate_fn=as_example)
        model, loader = engine.prepare(mlp(), loader)
        found = []
        with torch.no_grad():
            for batch in loader:
                out = model(batch.features["x"])
                whole = engine.gather({"out": out, "names": batch.names, "hit": out[:, 0] > 0})
                loss = engine.gather(F.cross_entropy(out, batch.labels))
                found.append(
                    (whole["out"], whole["hit"], [int(n[-1]) for n in whole["names"]], loss)
                )
        return found

    assert_same(case, "dp=3", "dp=3,zero=3")
    assert_same(case, *STAGES, expected=case(PlainPyTorch()))


def test_a_distributed_sampler_is_refused():
    def case(engine):
        engine.prepare(data.DataLoader(table(), 4, sampler=data.DistributedSampler(table())))

    with pytest.raises(RankFailure, match="Remove the sampler"):
        run_engine(case, "dp=2")


def test_an_unseeded_split_is_the_same_on_every_rank_or_refused():
    def job(engine_first):
        torch.seed()
        engine = Engine() if engine_first else None
        part, _ = data.random_split(range(40), [24, 16])
        engine = engine or Engine()
        rows = [engine.gather(batch) for batch in engine.prepare(data.DataLoader(part, 4))]
        assert torch.cat(rows).tolist() == list(part)

    run_ranks(job, 2, True)
    with pytest.raises(RankFailure, match="data set differs between ranks"):
        run_ranks(job, 2, False)


def test_other_passes_leave_the_training_pass_where_it_is():
    def case(engine):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = engine.prepare(model, optimizer, data.DataLoader(table(), 5, True))[-1]
        positions = []
        for batch in loader:
            engine.backward(classify(model, batch))
            optimizer.step()
            next(iter(loader))
            positions.append(loader.state_dict()["position"])
        list(loader)
        return positions, loader.epoch, loader.state_dict()["position"]

    assert run_engine(case, "dp=2")[0] == ([1, 2, 3, 4, 5], 1, 0)


def test_a_collate_function_that_counts_or_puts_the_sequence_first():
    rows = torch.arange(32.0).view(8, 4)

    def case(engine):
        counting = data.DataLoader(rows, 3, collate_fn=lambda some: (len(some), torch.stack(some)))
        square = data.DataLoader(rows, 4, collate_fn=lambda some: torch.stack(some, 1))
        counting, square = engine.prepare(counting, square)
        return [(n, engine.gather(x)) for n, x in counting], [engine.gather(x.T) for x in square]

    assert_same(case, "dp=2")

"""Data that divides itself by rank, and resuming without reading again."""

import io
import multiprocessing
import os
import tarfile

import datasets
import pytest
import torch
import torch.distributed as dist
import webdataset
from datasets.distributed import split_dataset_by_node
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from isotrain import Engine, IsotrainError, IsotrainWarning
from tests.harness import run_ranks

ROWS = 29


class AsksTorch(data.IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), ROWS, dist.get_world_size()))


class AsksEnvironment(data.IterableDataset):
    """With uneven parts."""

    def __iter__(self):
        return iter(range(3) if os.environ["RANK"] == "0" else range(3, ROWS))


class RankSampler:
    def __iter__(self):
        return iter(torch.randperm(ROWS)[dist.get_rank() :: 2].tolist())


def numbers(shards=4):
    return datasets.Dataset.from_dict({"i": [*range(ROWS)]}).to_iterable_dataset(shards)


def of_i(some):
    return torch.tensor([row["i"] for row in some])


def write_shards(folder):
    for shard in range(3):
        with tarfile.open(folder / f"{shard}.tar", "w") as file:
            for row in range(shard, ROWS, 3):
                entry = tarfile.TarInfo(f"{row}.cls")
                entry.size = len(text := str(row).encode())
                file.addfile(entry, io.BytesIO(text))


def test_data_that_divides_itself_by_rank_gives_every_row_once(tmp_path):
    write_shards(tmp_path)

    def web(**options):
        stream = webdataset.WebDataset(
            f"{tmp_path}/{{0..2}}.tar", shardshuffle=False, nodesplitter=webdataset.split_by_node
        )
        return data.DataLoader(stream.map(lambda row: int(row["cls"])), 4, **options)

    def job():
        Engine()
        rank, table = dist.get_rank(), datasets.Dataset.from_dict({"i": [*range(ROWS)]})
        loaders = {
            "asks torch": data.DataLoader(AsksTorch(), 4),
            "asks in a worker": data.DataLoader(AsksEnvironment(), 4, num_workers=1),
            "webdataset": web(),
            "webdataset in a worker": web(num_workers=1),
            "by node": data.DataLoader(
                split_dataset_by_node(numbers(), rank, 2), 4, collate_fn=of_i
            ),
            "table by node": data.DataLoader(
                split_dataset_by_node(table, rank, 2), 4, collate_fn=of_i
            ),
            "slice": data.DataLoader(torch.arange(ROWS).chunk(2)[rank], 4, shuffle=True),
            "sampler": data.DataLoader(range(ROWS), 4, sampler=RankSampler()),
            "list": data.DataLoader(range(ROWS), 4, sampler=[*range(rank, ROWS, 2)]),
        }
        for name, loader in loaders.items():
            engine = Engine(view="global")
            with pytest.warns(IsotrainWarning, match="differs by rank") as caught:
                prepared = engine.prepare(loader)
                passes = [[batch.tolist() for batch in prepared] for _ in range(2)]
            assert sum(each.category is IsotrainWarning for each in caught) == 1, name
            for batches in passes:
                assert sorted(row for batch in batches for row in batch) == [*range(ROWS)], name
                assert max(map(len, batches)) == 4 and len(batches) <= 9, name
            assert name != "slice" or len(prepared) == len(passes[0])

    run_ranks(job, 2)


def test_a_stream_that_only_differs_by_chance_is_read_by_the_first_rank():
    class Unseeded(data.IterableDataset):
        def __init__(self):
            self.order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(os.getpid()))
            self.seed, self.opened = os.getpid(), 0

        def __iter__(self):
            self.opened += 1
            return iter(self.order)

    def job():
        engine, stream = Engine(view="global"), Unseeded()
        rows = [
            row for batch in engine.prepare(data.DataLoader(stream, 4)) for row in batch.tolist()
        ]
        return sorted(rows), stream.opened

    assert run_ranks(job, 2) == [([*range(ROWS)], 1), ([*range(ROWS)], 0)]


class Noisy:
    """Counts the rows that any process loads. Each comes with a random number."""

    def __init__(self):
        self.loads = multiprocessing.Value("q", 0)

    def __len__(self):
        return 120

    def __getitem__(self, index):
        with self.loads.get_lock():
            self.loads.value += 1
        return index + torch.rand(())


class Seekable(Noisy, data.IterableDataset):
    at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __iter__(self):
        worker = data.get_worker_info()
        while (index := self.at * (worker.num_workers if worker else 1)) < 120:
            self.at += 1
            yield self[index + (worker.id if worker else 0)]
        self.at = 0


class Lagging(Seekable):
    """Its state is one row behind."""

    def __iter__(self):
        while self.at < 120:
            yield self[self.at].floor()
            self.at += 1
        self.at = 0


def counted(stream):
    rows = Noisy()
    stream = stream.map(lambda row: {"i": rows[row["i"]].floor()})
    stream.loads = rows.loads
    return stream


def many(shards=4):
    return datasets.Dataset.from_dict({"i": [*range(120)]}).to_iterable_dataset(shards)


# By name: a loader, whether its data set is registered too, and whether a resume seeks.
RESUMED = {
    "indexed": (lambda: data.DataLoader(Noisy(), 4, True, num_workers=2), False, True),
    "stream": (lambda: data.DataLoader(Seekable(), 4), False, True),
    "registered": (lambda: data.DataLoader(Seekable(), 4), True, True),
    "workers": (lambda: data.DataLoader(Seekable(), 4, num_workers=2), False, True),
    "lagging": (lambda: data.DataLoader(Lagging(), 4), True, False),
    "torchdata": (lambda: StatefulDataLoader(Seekable(), 4), False, True),
    "datasets": (lambda: data.DataLoader(counted(many()), 4, collate_fn=of_i), True, True),
    "datasets with workers": (
        lambda: data.DataLoader(counted(many()), 4, collate_fn=of_i, num_workers=2),
        False,
        True,
    ),
    "shuffle buffer": (
        lambda: data.DataLoader(counted(many().shuffle(0, buffer_size=9)), 4, collate_fn=of_i),
        False,
        False,
    ),
}


def run(make, registers, root, resumes, save_at=25):
    """The batches after the checkpoint, into a second pass, and the rows loaded for the first."""
    torch.manual_seed(0)
    engine, model, loader = Engine(view="global"), torch.nn.Linear(1, 1), make()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    model, optimizer, prepared = engine.prepare(model, optimizer, loader)
    if registers:
        engine.register_for_checkpointing(loader.dataset)
    if resumes:
        engine.load_state(root)
    seen, loads = [], None
    for _ in range(prepared.epoch, 2):
        for batch in prepared:
            if engine.step >= save_at:
                seen.append(batch.tolist())
                loads = loads or loader.dataset.loads.value
            model(batch.float()[:, None] + torch.rand(())).mean().backward()
            optimizer.step()
            if engine.step == save_at:
                engine.save_state(root)
            if engine.step == 33:
                break
    engine.close()
    return seen, loads


@pytest.mark.parametrize("ranks", [1, 2])
def test_resuming_seeks(tmp_path, ranks):
    def job():
        for name, (make, registers, seeks) in RESUMED.items():
            expected, _ = run(make, registers, tmp_path / name, resumes=False)
            found, loads = run(make, registers, tmp_path / name, resumes=True)
            assert found == expected and len(found) == 8, name
            assert loads <= 40 or not seeks, (name, loads)

    run_ranks(job, ranks)


def test_a_checkpoint_with_only_a_position_does_not_skip_a_registered_stream_twice():
    def job():
        engine, stream = Engine(), Seekable()
        loader = engine.prepare(data.DataLoader(stream, 4))
        engine.register_for_checkpointing(stream)
        batches = iter(loader)
        next(batches), next(batches)
        released = {key: value for key, value in loader.state_dict().items() if key != "place"}
        loader.load_state_dict(released)
        return next(iter(loader)).floor().tolist()

    assert run_ranks(job, 1) == [[8, 9, 10, 11]]


def test_data_by_rank_resumes_in_its_layout_and_is_refused_in_another(tmp_path):
    def make():
        stream = counted(split_dataset_by_node(many(), dist.get_rank(), dist.get_world_size()))
        return data.DataLoader(stream, 4, collate_fn=of_i)

    def job():
        with pytest.warns(IsotrainWarning, match="differs by rank"):
            expected, _ = run(make, False, tmp_path, resumes=False)
        found, loads = run(make, False, tmp_path, resumes=True)
        assert found == expected and loads <= 8

    run_ranks(job, 2)
    with pytest.raises(IsotrainError, match="divides itself by rank"):
        run(lambda: data.DataLoader(counted(many()), 4, collate_fn=of_i), False, tmp_path, True)

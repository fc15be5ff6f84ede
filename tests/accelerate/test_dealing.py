"""Which rows go to which process, against Accelerate's own samplers."""

import itertools

import pytest
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import BatchSampler

from isotrain.accelerate.dealing import Deal, DealtBatches, DealtStream

pytestmark = pytest.mark.quick
FLAGS = (False, True)


def deals():
    for rows, size, processes, split, drop_last in itertools.product(
        range(1, 28), (1, 2, 3, 6), (2, 3), FLAGS, FLAGS
    ):
        if not (split and size % processes):
            for index in range(processes):
                yield rows, Deal(index, processes, size, split, drop_last)


@pytest.mark.parametrize("even", FLAGS)
def test_batches_of_a_map_style_dataset(even):
    for rows, deal in deals():
        source = BatchSampler(range(rows), deal.batch_size, deal.drop_last)
        expected = BatchSamplerShard(source, deal.processes, deal.index, deal.split, even)
        dealt = DealtBatches(source, deal, even)
        assert (list(dealt), len(dealt)) == (list(expected), len(expected)), (rows, deal)
        assert dealt.remainder == (0 if deal.drop_last else rows % deal.rows)


@pytest.mark.parametrize("even", FLAGS)
def test_batches_of_varying_size(even):
    for count, processes in itertools.product(range(1, 9), (2, 3)):
        source = [[n] * (n % 3 + 1) for n in range(count)]
        for index in range(processes):
            expected = BatchSamplerShard(source, processes, index, even_batches=even)
            dealt = DealtBatches(source, Deal(index, processes, None, False, False), even)
            assert (list(dealt), len(dealt)) == (list(expected), len(expected))


def test_rows_of_a_stream_that_every_process_reads():
    for rows, deal in deals():
        expected = IterableDatasetShard(
            range(rows), deal.batch_size, deal.drop_last, deal.processes, deal.index, deal.split
        )
        dealt = DealtStream(range(rows), deal)
        assert list(dealt) == list(iter(expected)), (rows, deal)
        assert len(dealt) == len(list(dealt))

import numpy as np
import pytest
from scipy import stats
from torch.utils.data import DataLoader

from vissl_tb import ShardedSampler
from vissl_tb.testing import fake_job


def order(length, epoch=0, seed=0, world_size=1, consumed=None, **options):
    """All ranks' samples, in the order in which the steps take them."""
    shares = []
    for rank in range(world_size):
        sampler = ShardedSampler(length, seed=seed, rank=rank, world_size=world_size, **options)
        sampler.set_epoch(epoch, consumed=consumed)
        shares.append(list(sampler))
        assert len(shares[-1]) == len(sampler)
    return [shares[place % world_size][place // world_size] for place in range(sum(map(len, shares)))]


@pytest.mark.parametrize("length", [1, 2, 10, 256, 257, 10_000])
def test_one_permutation_whatever_the_world_size(length):
    reference = order(length)
    assert sorted(reference) == list(range(length))
    for world_size in (2, 3, 7):
        assert order(length, world_size=world_size, pad=False) == reference
        assert (
            order(length, world_size=world_size) == (reference * 8)[: -(-length // world_size) * world_size]
        )


def test_the_order_is_fixed_since_checkpoints_rely_on_it():
    assert order(10, epoch=1, seed=2) == [9, 0, 8, 7, 5, 4, 2, 6, 1, 3]
    assert order(5, shuffle=False) == [0, 1, 2, 3, 4]
    assert order(0) == []


def test_resuming_on_other_numbers_of_ranks_repeats_and_skips_nothing():
    seen = order(101, 3, world_size=4)[:40]
    seen += order(101, 3, world_size=3, consumed=40)[:27]
    seen += order(101, 3, world_size=5, consumed=67, pad=False)
    assert seen == order(101, 3)
    assert order(101, 3, world_size=4, consumed=104) == []


def test_a_frameworks_own_set_epoch_keeps_the_offset():
    with fake_job(rank=1, world_size=2):
        sampler = ShardedSampler(20)
        loader = DataLoader(range(20), batch_size=2, sampler=sampler)
        sampler.set_epoch(2, consumed=12)
        sampler.set_epoch(2)
        assert [int(index) for batch in loader for index in batch] == order(20, 2)[13::2]
        sampler.set_epoch(3)
        assert len(loader) == 5


def test_a_large_shuffle_is_well_mixed():
    length = 100_003
    first, second = np.array(order(length)), np.array(order(length, epoch=1))
    pairs = [(np.arange(length), first), (first, second), (first, order(length, seed=1))]
    pairs += [(first[:-lag], first[lag:]) for lag in (1, 2, 64, 256, 512)]
    for left, right in pairs:
        for cell in (lambda values: values * 30 // length, lambda values: values % 32):
            table = stats.contingency.crosstab(cell(np.asarray(left)), cell(np.asarray(right))).count
            assert 1e-4 < stats.chi2_contingency(table).pvalue < 1 - 1e-4


@pytest.mark.slow
def test_all_orders_of_a_small_set_are_equally_likely():
    _, counts = np.unique([order(4, epoch) for epoch in range(240)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    "arguments", [{"length": -1}, {"length": [1]}, {"length": 5, "rank": 2, "world_size": 2}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=r"length|rank 2"):
        ShardedSampler(**arguments)

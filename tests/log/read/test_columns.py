"""Turning events into one column for each tag."""

import random
from collections import defaultdict

import pytest

from vissl_tb.log.read.timeline import columns_of


@pytest.mark.parametrize("seed", range(20))
def test_each_tag_gets_its_points_in_the_order_of_the_log(seed):
    rng = random.Random(seed)
    tag_sets = [tuple(rng.sample("abcdefgh", rng.randint(1, 3))) for _ in range(4)]
    events, expected = [], defaultdict(list)
    for wall_time in range(200):
        step, tags = rng.randrange(50), rng.choice(tag_sets)
        values = [rng.random() for _ in tags]
        events.append((step, wall_time, tags, values, True))
        for tag, value in zip(tags, values, strict=True):
            expected[tag].append((step, value, wall_time))

    found = {tag: list(zip(*column, strict=True)) for tag, column in columns_of(events).items()}

    assert expected and found == expected

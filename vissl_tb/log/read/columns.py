"""Turns events, which each hold many tags at one step, into one column of steps and values for each tag."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from vissl_tb.log.format.entries import Column

# `Points`, or a plain tuple with its fields.
Event = tuple[int, float, tuple[str, ...], Sequence[float], bool]


def columns_of(events: Sequence[Event]) -> dict[str, Column]:
    """Return each tag's points. Events with the same tags are transposed at once, which makes it fast.

    A tag that comes in events of several kinds is sorted by step, with repeats in their order in the log.
    """
    places_by_tags: dict[tuple[str, ...], list[int]] = defaultdict(list)
    tags, places = None, list[int]()
    for place, event in enumerate(events):
        if event[2] != tags:  # comparing is cheaper than hashing
            tags, places = event[2], places_by_tags[event[2]]
        places.append(place)
    parts: dict[str, list[tuple[Column, list[int]]]] = defaultdict(list)
    for tags, places in places_by_tags.items():
        group = [events[place] for place in places]
        steps, wall_times = [event[0] for event in group], [event[1] for event in group]
        values = list(chain.from_iterable([event[3] for event in group]))
        for index, tag in enumerate(tags):
            parts[tag].append((Column(steps, values[index :: len(tags)], wall_times), places))
    return {tag: found[0][0] if len(found) == 1 else _merged(found) for tag, found in parts.items()}


def _merged(parts: list[tuple[Column, list[int]]]) -> Column:
    points = sorted(
        point
        for column, places in parts
        for point in zip(column.steps, places, column.values, column.wall_times, strict=True)
    )
    return Column([it[0] for it in points], [it[2] for it in points], [it[3] for it in points])

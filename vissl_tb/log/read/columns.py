"""Turns events, which each hold many tags at one step, into one column of steps and values for each tag."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vissl_tb.log.format.entries import Points


class Column(NamedTuple):
    steps: Sequence[int]
    values: Sequence[float]
    wall_times: Sequence[float]


def columns_of(events: Iterable[Points]) -> dict[str, Column]:
    """Return each tag's points.

    Events with the same tags are transposed at once, which is what makes it fast.

    A tag that comes in events of several kinds is sorted by step, with repeats in their order in the log.
    """
    groups: dict[tuple[str, ...], list[Points]] = {}
    places: dict[tuple[str, ...], list[int]] = {}
    for place, event in enumerate(events):
        if (group := groups.get(event[2])) is None:
            groups[event[2]], places[event[2]] = [event], [place]
        else:
            group.append(event)
            places[event[2]].append(place)
    parts: dict[str, list[tuple[Column, list[int]]]] = {}
    for tags, group in groups.items():
        steps, wall_times, _, rows, _ = zip(*group, strict=True)
        for tag, values in zip(tags, zip(*rows, strict=False), strict=False):
            parts.setdefault(tag, []).append((Column(steps, values, wall_times), places[tags]))
    return {tag: found[0][0] if len(found) == 1 else _merged(found) for tag, found in parts.items()}


def _merged(parts: list[tuple[Column, list[int]]]) -> Column:
    points = [
        point
        for column, places in parts
        for point in zip(column.steps, places, column.values, column.wall_times, strict=True)
    ]
    points.sort(key=lambda point: point[:2])
    steps, _, values, wall_times = zip(*points, strict=True)
    return Column(steps, values, wall_times)

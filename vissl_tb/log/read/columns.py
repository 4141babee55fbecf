"""Turns events, which each hold many tags at one step, into one column of steps and values for each tag."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, groupby
from operator import itemgetter

from vissl_tb.log.format.entries import Column

# `Points`, or a plain tuple with its fields.
Event = tuple[int, float, tuple[str, ...], Sequence[float], bool, int | None]


def columns_of(events: Sequence[Event]) -> dict[str, Column]:
    """Return each tag's points, in their order in the log."""
    parts: dict[str, list[Column]] = defaultdict(list)
    for group in _groups_with_equal_tags(events):
        tags = group[0][2]
        steps, wall_times = [event[0] for event in group], [event[1] for event in group]
        values = list(chain.from_iterable([event[3] for event in group]))
        for index, tag in enumerate(tags):
            parts[tag].append(Column(steps, values[index :: len(tags)], wall_times))
    return {tag: found[0] if len(found) == 1 else _joined(found) for tag, found in parts.items()}


def _groups_with_equal_tags(events: Sequence[Event]) -> list[list[Event]]:
    """Group the events that have the same tags, since transposing a whole group at once is fast.

    If a tag also comes among other tags, only neighbours are grouped, so that its points keep their order.
    """
    stretches = [(tags, list(neighbours)) for tags, neighbours in groupby(events, key=itemgetter(2))]
    tag_sets = {tags for tags, _ in stretches}
    uses = Counter(chain.from_iterable(tag_sets))
    overlapping = {tags for tags in tag_sets if any(uses[tag] > 1 for tag in tags)}
    groups: dict[object, list[Event]] = defaultdict(list)
    for place, (tags, neighbours) in enumerate(stretches):
        groups[place if tags in overlapping else tags] += neighbours
    return list(groups.values())


def _joined(parts: list[Column]) -> Column:
    return Column(*(list(chain.from_iterable(field)) for field in zip(*parts, strict=True)))

"""What the ranks have given for one step, kept as they sent it: in matrices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.records import CompletionRule, Reduction, Tags
from vissl_tb.merge.protocol import MetricEntry
from vissl_tb.merge.shard_stats import SHARD_REDUCTIONS

_BYTES_PER_TAG, _BYTES_PER_BLOCK = 60, 500


class Block(NamedTuple):
    """A weight and a row of values for each of some ranks."""

    ranks: NDArray[np.intp]
    weights: NDArray[np.float64]
    values: NDArray[np.float64]

    def columns(self, places: Sequence[int]) -> "Block":
        return Block(self.ranks, self.weights, self.values[:, places])


@dataclass(eq=False, slots=True)
class TagGroup:
    """Tags that have all come together, from the same ranks."""

    tags: Tags
    rule: CompletionRule
    reduction: Reduction | None  # None if the ranks disagree
    blocks: list[Block] = field(default_factory=list)
    piece_tags: list[Tags] = field(default_factory=list)  # of each block, where the blocks are pieces

    def ranks(self) -> NDArray[np.intp]:
        return np.concatenate([block.ranks for block in self.blocks])


class PendingStep:
    """Invariant: each tag is in one group. `{a, b}` from rank 0 and `{a, c}` from rank 1 make three."""

    def __init__(self, horizon: int, wall_time: float) -> None:
        self.horizon = horizon
        self.wall_time = wall_time
        self.groups: dict[Tags, TagGroup] = {}
        self.size = 0
        self._homes: dict[str, TagGroup] = {}

    def add(self, entry: MetricEntry, block: Block) -> None:
        self.horizon = max(self.horizon, entry.horizon)
        self.size += block.values.nbytes + _BYTES_PER_BLOCK
        if (
            entry.reduction in SHARD_REDUCTIONS
        ):  # all of a step's go together, as nobody knows whose are to come
            name = (f"the model's {entry.reduction.value}", entry.rule.name)
            pieces = self.groups.setdefault(name, TagGroup(name, entry.rule, entry.reduction))
            pieces.blocks.append(block)
            pieces.piece_tags.append(entry.tags)
            return
        if entry.tags in self.groups or self._homes.keys().isdisjoint(entry.tags):
            self._extend(self.groups.get(entry.tags), entry.tags, entry, block)
            return
        places: defaultdict[TagGroup | None, list[int]] = defaultdict(list)
        for place, tag in enumerate(entry.tags):
            places[self._homes.get(tag)].append(place)
        for home, own in places.items():
            tags = tuple([entry.tags[place] for place in own])
            self._extend(home and self._split_off(home, tags), tags, entry, block.columns(own))

    def remove(self, group: TagGroup) -> None:
        del self.groups[group.tags]
        if self.groups and not group.piece_tags:
            for tag in group.tags:
                del self._homes[tag]

    def _extend(self, group: TagGroup | None, tags: Tags, entry: MetricEntry, block: Block) -> None:
        if group is None:
            group = self._enter(TagGroup(tags, entry.rule, entry.reduction))
            self.size += _BYTES_PER_TAG * len(tags)
        elif group.reduction is not entry.reduction:
            group.reduction = None
        group.blocks.append(block)

    def _enter(self, group: TagGroup) -> TagGroup:
        self.groups[group.tags] = group
        self._homes.update(dict.fromkeys(group.tags, group))
        return group

    def _split_off(self, group: TagGroup, tags: Tags) -> TagGroup:
        if tags == group.tags:
            return group
        del self.groups[group.tags]
        places = {tag: place for place, tag in enumerate(group.tags)}
        taken = [places.pop(tag) for tag in tags]
        part = TagGroup(tags, group.rule, group.reduction, [block.columns(taken) for block in group.blocks])
        if places:
            left = list(places.values())
            group.tags, group.blocks = tuple(places), [block.columns(left) for block in group.blocks]
            self.groups[group.tags] = group
        return self._enter(part)

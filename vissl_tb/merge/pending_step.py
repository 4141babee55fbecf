"""Holds what the ranks have sent for one step until it is complete, in matrices with a row for each rank."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.records import CompletionRule, Reduction, Tags
from vissl_tb.merge.protocol import MetricEntry
from vissl_tb.merge.reductions import SHARD_REDUCTIONS, reduce_calls

_BYTES_PER_TAG, _BYTES_PER_BLOCK = 60, 500
_FOLD_EVERY_BLOCKS = 256


class Block(NamedTuple):
    """What some ranks sent in one message: a weight and a row of values for each."""

    ranks: NDArray[np.intp]
    weights: NDArray[np.float64]
    values: NDArray[np.float64]

    def columns(self, indices: Sequence[int]) -> "Block":
        return Block(self.ranks, self.weights, self.values[:, indices])


@dataclass(eq=False, slots=True)
class TagGroup:
    """Tags that have always come together, from the same ranks, so they are complete at the same time."""

    tags: Tags
    rule: CompletionRule
    reduction: Reduction | None  # None if the ranks disagree
    clock: int | None = None
    blocks: list[Block] = field(default_factory=list)
    shard_tags: list[Tags] = field(default_factory=list)  # for shard statistics: the tags of each block

    def ranks(self) -> NDArray[np.intp]:
        return np.concatenate([block.ranks for block in self.blocks])

    def fold(self) -> Block:
        """Join the blocks into one, with a row for each rank, in order."""
        ranks, weights, values = map(np.concatenate, zip(*self.blocks, strict=True))
        order = np.lexsort((weights <= 0, ranks))
        block = Block(ranks[order], weights[order], values[order])
        is_first = np.diff(block.ranks, prepend=-1) > 0
        if not is_first.all() and self.reduction is not None:
            rows = is_first | (block.weights > 0)
            ranks, weights, values = block.ranks[rows], block.weights[rows], block.values[rows]
            starts = np.flatnonzero(np.diff(ranks, prepend=-1))
            totals = np.add.reduceat(weights, starts)
            block = Block(ranks[starts], totals, reduce_calls(self.reduction, values, weights, starts))
        self.blocks = [block]
        return block


class PendingStep:
    """The groups of one step. Each tag is in exactly one group.

    So `{a, b}` from rank 0 and `{a, c}` from rank 1 make three groups. The step is over for a rank once it
    has passed `horizon`.
    """

    def __init__(self, horizon: int, wall_time: float) -> None:
        self.horizon = horizon
        self.wall_time = wall_time
        self.groups: dict[Tags, TagGroup] = {}
        self.size = 0
        self.waits_for_all = False  # a group is not complete just because the ranks have moved on
        self._group_of: dict[str, TagGroup] = {}

    def add(self, entry: MetricEntry, block: Block) -> None:
        self.horizon = max(self.horizon, entry.horizon)
        self.waits_for_all |= entry.rule is CompletionRule.GIVEN
        self.size += block.values.nbytes + _BYTES_PER_BLOCK
        if (
            entry.reduction in SHARD_REDUCTIONS
        ):  # all of a step's go together, as nobody knows whose are to come
            name = (f"the model's {entry.reduction.value}", entry.rule.name)
            shard_stats = self.groups.setdefault(name, TagGroup(name, entry.rule, entry.reduction))
            shard_stats.blocks.append(block)
            shard_stats.shard_tags.append(entry.tags)
            return
        if entry.tags in self.groups or self._group_of.keys().isdisjoint(entry.tags):
            self._extend(self.groups.get(entry.tags), entry.tags, entry, block)
            return
        indices: defaultdict[TagGroup | None, list[int]] = defaultdict(list)
        for index, tag in enumerate(entry.tags):
            indices[self._group_of.get(tag)].append(index)
        for group, own in indices.items():
            tags = tuple([entry.tags[index] for index in own])
            self._extend(group and self._split_off(group, tags), tags, entry, block.columns(own))

    def remove(self, group: TagGroup) -> None:
        del self.groups[group.tags]
        if self.groups and not group.shard_tags:
            for tag in group.tags:
                del self._group_of[tag]

    def _extend(self, group: TagGroup | None, tags: Tags, entry: MetricEntry, block: Block) -> None:
        if group is None:
            group = self._enter(TagGroup(tags, entry.rule, entry.reduction, entry.clock))
            self.size += _BYTES_PER_TAG * len(tags)
        elif group.reduction is not entry.reduction:
            group.reduction = None
        group.blocks.append(block)
        if len(group.blocks) % _FOLD_EVERY_BLOCKS == 0:  # so that a rank's many calls take no room
            self.size -= sum(it.values.nbytes + _BYTES_PER_BLOCK for it in group.blocks)
            self.size += group.fold().values.nbytes + _BYTES_PER_BLOCK

    def _enter(self, group: TagGroup) -> TagGroup:
        self.groups[group.tags] = group
        self._group_of.update(dict.fromkeys(group.tags, group))
        return group

    def _split_off(self, group: TagGroup, tags: Tags) -> TagGroup:
        """Move these tags out of a group into a new one, and return that."""
        if tags == group.tags:
            return group
        del self.groups[group.tags]
        indices = {tag: index for index, tag in enumerate(group.tags)}
        taken = [indices.pop(tag) for tag in tags]
        part = TagGroup(
            tags, group.rule, group.reduction, group.clock, [it.columns(taken) for it in group.blocks]
        )
        if indices:
            left = list(indices.values())
            group.tags, group.blocks = tuple(indices), [block.columns(left) for block in group.blocks]
            self.groups[group.tags] = group
        return self._enter(part)

"""Holds what the ranks send for a step until it is complete, and merges it. It has no thread or store."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.records import CompletionRule, RankProgress, Reduction, Sink, Tags
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import name_ranks
from vissl_tb.merge.protocol import MessageBatch, MetricEntry, RankState, StepSpan
from vissl_tb.merge.reductions import (
    SHARD_REDUCTIONS,
    RankShardStats,
    RankValues,
    combine_shards,
    reduce_across_ranks,
    reduce_calls,
)

_BYTES_PER_TAG, _BYTES_PER_BLOCK = 60, 500
_FOLD_EVERY_BLOCKS = 256
ROOM_BYTES = 128 << 20
ROOM_BYTES_PER_RANK = 1 << 20  # so that a large job has room for some steps too
Mask = NDArray[np.bool_]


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


class FlushBlockers(NamedTuple):
    """The ranks and the tags that a flush is still waiting for."""

    ranks: Mask
    tags: set[str]


class Merger:
    """Collects all ranks' values for each step, and writes a tag once it is complete.

    A tag at a step is complete when no rank can still add to it. A rank cannot once it has given the tag,
    has closed without an error, or has passed the step by the tag's `CompletionRule`. If rank 0 gives `a`
    and `b` at step 3 and rank 1 gives only `a`, then `a` is written at once, and `b` when rank 1 logs step 4.
    """

    def __init__(self, world_size: int, sink: Sink, reporter: WarningReporter) -> None:
        self.states = np.full(world_size, RankState.UNHEARD, np.int8)
        self.reach = np.full((len(RankProgress()), world_size), -1, np.int64)
        self.uneven_tags: set[str] = set()  # those that some rank has been seen to omit
        self.on_section: Callable[[RankValues], None] = lambda given: None
        self._sink = sink
        self._reporter = reporter
        self._pending: dict[int, PendingStep] = {}
        self._given: dict[str, int] = {}  # the step at which each tag was last written
        self._room = max(ROOM_BYTES, ROOM_BYTES_PER_RANK * world_size)
        self._written: tuple[int, ...] = ()  # the first and the last step
        self._lost_steps: dict[
            int, tuple[StepSpan, ...]
        ] = {}  # by rank: the steps whose values it has dropped
        self._given_up_until = -1  # steps up to this one can no longer be complete

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def is_full(self) -> bool:
        return sum(pending.size for pending in self._pending.values()) > self._room

    @property
    def awaited_ranks(self) -> Mask:
        """Return a mask of the ranks whose values are waited for."""
        return self.states <= _FAILED

    @property
    def slowest(self) -> float:
        """Return the position of the rank that is furthest behind."""
        positions = self.reach[_LOG][self.awaited_ranks]
        return int(positions.min()) if len(positions) else math.inf

    def receive(self, batch: MessageBatch) -> None:
        """Take in one message from some ranks: their progress, and their values."""
        ranks, progress = batch.ranks, batch.message.progress
        if len(late := ranks[self.states[ranks] >= _LEFT]) and self._written:
            first, last = self._written
            message = (
                f"{name_ranks(late)} started a hook late, so steps {first} to {last} were merged without it"
            )
            self._reporter.warn("late", message)
            self._give_up_until(last)
        self.states[ranks] = progress.state
        self.reach[:, ranks] = np.array(progress.reach)[:, None]
        if progress.lost:
            self._lost_steps[int(ranks[0])] = progress.lost
            first, last = progress.lost[-1]
            self._reporter.warn(
                ("lost", len(progress.lost)),
                f"{name_ranks(ranks)} dropped values, so steps {first} to {last} are left out",
            )
        start = 0
        for entry in batch.message.entries:
            numbers = batch.numbers[:, start : start + entry.width]
            start += entry.width
            if entry.rule is CompletionRule.GIVEN:  # a flush should not wait long for another rank's thread
                self.uneven_tags.update(entry.tags)
            if entry.step not in self._pending:
                self._pending[entry.step] = PendingStep(entry.horizon, float(numbers[0, 0]))
            self._pending[entry.step].add(entry, Block(ranks, numbers[:, 1], numbers[:, 2:]))

    def leave_out_unheard(self) -> None:
        """Stop waiting for the ranks that have never sent anything."""
        if len(unheard := (self.states == RankState.UNHEARD).nonzero()[0]):
            message = f"{name_ranks(unheard)} started no hook; metrics are merged over the other ranks"
            self._reporter.warn("unheard", message)
            self.states[unheard] = RankState.ABSENT

    def write_complete(self) -> None:
        """Merge and write every pending tag to which no rank can still add."""
        slowest, awaited_ranks = self.slowest, self.awaited_ranks
        passed = int(self.reach[:, awaited_ranks].min(initial=1 << 62))  # by all ranks, in all lanes
        for step in sorted(self._pending):
            pending = self._pending[step]
            if step > slowest and not (self.states == _FAILED).any():
                break
            is_incomplete = step <= self._given_up_until or any(
                first <= step <= last for spans in self._lost_steps.values() for first, last in spans
            )
            if is_incomplete or (pending.horizon < passed and not pending.waits_for_all):
                complete = list(pending.groups.values())
            else:
                complete = [group for group, awaited in self._awaited(step) if not awaited.any()]
            for group in complete:
                pending.remove(group)
                if not is_incomplete:
                    self._write(step, pending, group)
            if not pending.groups:
                del self._pending[step]

    def shed(self) -> None:
        """Drop the oldest steps to make room. This is for when the slowest rank has stopped."""
        while self.is_full:
            steps = sorted(self._pending)
            self.drop_until(steps[len(steps) // 4], "the buffer is full")

    def drop_until(self, last_step: float, reason: str) -> None:
        """Drop the pending steps up to `last_step`, with a warning that names the missing ranks."""
        steps = [step for step in self._pending if step <= last_step]
        if steps:
            late = np.logical_or.reduce([awaited for _, awaited in self._awaited(min(steps))])
            late = late if late.any() else self.awaited_ranks & (self.reach[_LOG] < min(steps))
            self._reporter.warn(
                reason,
                f"dropping the metrics of steps {min(steps)} to {max(steps)}: "
                f"{reason}, and {name_ranks(late.nonzero()[0])} did not report them",
            )
            self._give_up_until(max(steps))
        for step in steps:
            del self._pending[step]

    def flush_blockers(self, ranks: NDArray[np.intp], at: RankProgress) -> FlushBlockers:
        """Return what must still arrive before all that these ranks had logged by `at` is written."""
        positions, stepped, _ = self.reach
        behind, tags = self.awaited_ranks & (stepped < at.stepped) & (positions <= at.stepped), set[str]()
        for step in sorted(self._pending):
            if step > at.position or len(tags) > 100:
                break
            for group, awaited in self._awaited(step):
                if np.isin(ranks, group.ranks()).any():
                    behind |= awaited
                    tags.update(group.tags if awaited.any() else ())
        return FlushBlockers(behind, tags)

    def _awaited(self, step: int) -> Iterator[tuple[TagGroup, Mask]]:
        """Yield each pending group of a step, with a mask of the ranks that may still add to it."""
        pending, open_ranks = self._pending[step], self.awaited_ranks
        may_log = open_ranks & (self.reach[_LOG] <= pending.horizon)
        # A rank that has not called `on_step` so far may never do so.
        may_step = may_log | (open_ranks & (self.reach[CompletionRule.STEP] >= 0))
        for group in pending.groups.values():
            if all(self._given.get(tag) == step for tag in group.tags):
                awaited = np.zeros_like(open_ranks)  # these are further calls, which the log folds in
            elif group.rule is CompletionRule.GIVEN:
                awaited = open_ranks.copy()
            elif group.rule is CompletionRule.LOG:
                awaited = may_log.copy()
            else:
                awaited = may_step & (self.reach[group.rule] < step)
            if not group.shard_tags:
                awaited[group.ranks()] = False
            yield group, awaited

    def _write(self, step: int, pending: PendingStep, group: TagGroup) -> None:
        if group.reduction is None:
            message = f"the ranks reduce {group.tags[0]!r} in different ways, so it is left out"
            self._reporter.warn("reduce", message)
            return
        if group.shard_tags:
            shard_stats = [
                RankShardStats(rank, tags, row)
                for tags, block in zip(group.shard_tags, group.blocks, strict=True)
                for rank, row in zip(block.ranks.tolist(), block.values, strict=True)
            ]
            self._sink.put(
                combine_shards(group.reduction, step, pending.wall_time, shard_stats, self._reporter)
            )
            return
        ranks, weights, values = group.fold()
        order = np.arange(len(ranks))
        is_first = self._given.get(group.tags[0]) != step
        self._given.update(dict.fromkeys(group.tags, step))
        if (
            is_first
            and group.rule is CompletionRule.LOG
            and len(order) < np.count_nonzero(self.states != _ABSENT)
        ):
            self.uneven_tags.update(group.tags)
        order = order[weights[order] > 0]
        if len(order):
            self._written = (min([step, *self._written]), max([step, *self._written]))
            given = RankValues(
                step, pending.wall_time, group.tags, ranks[order], weights[order], values[order]
            )
            self._sink.put(reduce_across_ranks(group.reduction, given, group.clock))
            if group.reduction is Reduction.SECTION:
                self.on_section(given)

    def _give_up_until(self, step: int) -> None:
        self._given_up_until = max(self._given_up_until, step)


# NumPy is slow to take an enum's member for a number.
_LOG, _FAILED, _LEFT, _ABSENT = map(
    int, (CompletionRule.LOG, RankState.FAILED, RankState.LEFT, RankState.ABSENT)
)

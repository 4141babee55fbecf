"""Combines the calls that give one tag at one step, such as a `log` for each validation batch.

The newest step's records are held back for a moment, and later calls are folded into them. If a call comes
after its record has gone, the new result replaces the point. This has no file or thread.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from vissl_tb.common.records import PackedStep, RankScalars, Record, Reduction, Scalar, StepValues, Tags
from vissl_tb.log.format.notes import NoteBody, SavedNote

_HOLD_SEC = 0.4
_HOLD_REPEATED_SEC = 30.0  # each replacement costs a rewind, so a step that is known to go on waits longer
_MOST_TAG_SETS = 32
_MEANS = (Reduction.MEAN, Reduction.STEP_MEAN)
_SUMS = (Reduction.SUM, Reduction.STEP_SUM)


@dataclass(slots=True)
class NoteRecord(Record):
    """A note whose place among the points matters."""

    body: NoteBody


@dataclass(slots=True)
class _Total:
    """A tag's result at its latest step, and its place in the record that carries it."""

    record: RankScalars
    place: int
    weight: float


class StepReducer:
    """Passes all records on in order, but for those that it holds or has folded into others."""

    def __init__(self) -> None:
        self._held: dict[int, RankScalars] = {}  # by id
        self._waiting: list[RankScalars] = []  # those of them that came in an earlier batch
        self._top = -1  # a later step has no earlier calls
        self._newest: dict[Tags, RankScalars] = {}  # not yet in `_totals`, which most steps never need
        self._totals: dict[str, _Total] = {}
        self._repeated: set[Tags] = set()
        self._called_at = -math.inf

    def add(self, records: Iterable[Record | Scalar], now: float) -> list[Record | Scalar]:
        passed: list[Record | Scalar] = []
        for given in records:
            if (kind := type(given)) is tuple:  # there may be millions of these
                passed.append(given)
                continue
            record = RankScalars(*given) if kind is PackedStep else given  # type: ignore[misc]
            if not isinstance(record, RankScalars):
                if type(record) is NoteRecord and isinstance(record.body, SavedNote):  # it covers them
                    self._pass_on_held(passed)
                passed.append(record)
            elif record.weight[0] > 0:
                self._called_at = now
                if record.step > self._top:
                    self._top = record.step
                    if self._waiting:
                        self._pass_on_held(passed)
                    self._held, self._newest[record.tags] = {id(record): record}, record
                    passed.append(record)
                else:
                    self._fold(record, passed)
        if len(self._newest) > _MOST_TAG_SETS:
            self._enter_newest()
        self._waiting = list(self._held.values())
        passed = [record for record in passed if id(record) not in self._held] if self._held else passed
        is_repeated = any(record.tags in self._repeated for record in self._held.values())
        if now - self._called_at > (_HOLD_REPEATED_SEC if is_repeated else _HOLD_SEC):
            passed += self.release(with_step_values=False)
        return passed

    def release(self, *, with_step_values: bool = True) -> list[RankScalars]:
        """Return the held records. The accumulator cannot take a step's values back, so those wait longer."""
        released = [it for it in self._held.values() if with_step_values or type(it) is not StepValues]
        self._held = {
            key: it for key, it in self._held.items() if not with_step_values and type(it) is StepValues
        }
        self._waiting = list(self._held.values())
        return released

    def _pass_on_held(self, passed: list[Record | Scalar]) -> None:
        """Let go of the held records. Those of this batch are in their places already."""
        passed[:0], self._waiting = self._waiting, []
        self._held = {}

    def _enter_newest(self) -> None:
        for record in sorted(self._newest.values(), key=lambda it: it.step):
            for place, tag in enumerate(record.tags):
                self._totals[tag] = _Total(record, place, record.weight[0])
        self._newest.clear()

    def _fold(self, record: RankScalars, passed: list[Record | Scalar]) -> None:
        """Fold a call into the held records, and add a new one for the tags that have none."""
        self._enter_newest()
        weight, rest, grown = record.weight[0], dict[str, tuple[float, float]](), dict[int, _Total]()
        for tag, value in zip(record.tags, record.values, strict=True):
            total = self._totals.get(tag)
            is_repeat = total is not None and total.record.step == record.step
            if (
                total is None
                or not is_repeat
                or (type(record) is StepValues and id(total.record) not in self._held)
            ):
                rest[tag] = value, weight
                continue
            self._repeated.update(
                (record.tags, total.record.tags) if len(self._repeated) < _MOST_TAG_SETS else ()
            )
            value = _combined(total, value, weight, record.reduction)
            total.weight += weight
            if id(total.record) not in self._held:
                rest[tag] = value, total.weight
                continue
            if type(total.record.values) is not list:
                total.record.values = list(total.record.values)
            total.record.values[total.place] = value
            grown[id(total.record)] = total
        for total in grown.values():
            total.record.weight = (total.weight,)
        if not rest:
            return
        new = replace(record, tags=tuple(rest), values=[it for it, _ in rest.values()], on_repeat="replace")
        self._totals.update({tag: _Total(new, place, rest[tag][1]) for place, tag in enumerate(rest)})
        if len(self._held) > _MOST_TAG_SETS or any(
            it.step != new.step for it in self._held.values() if it.tags == new.tags
        ):
            self._pass_on_held(passed)
        self._held[id(new)] = new
        passed.append(new)


def _combined(total: _Total, value: float, weight: float, reduction: Reduction) -> float:
    earlier = total.record.values[total.place]
    if reduction is not total.record.reduction:
        return value
    if reduction in _MEANS:
        return (
            value if value == earlier else (earlier * total.weight + value * weight) / (total.weight + weight)
        )
    if reduction in _SUMS:
        return earlier + value
    if reduction in (Reduction.MIN, Reduction.MAX) and not math.isnan(value):  # a NaN must stay visible
        return (min if reduction is Reduction.MIN else max)(earlier, value)
    return value

"""Decides which calls of `on_step` are written, and keeps the last step's until the hook closes."""

from collections.abc import Sequence

from vissl_tb.api.hook_state import HookState
from vissl_tb.common.records import MappedValues, RankScalars, Sink, Tags
from vissl_tb.health.status import TrainingStatus

_MOST_KEPT_CALLS = 1000  # a step with more is written

_Call = tuple[int, float, Tags, Sequence[float], Sequence[float]]


class WrittenSteps:
    """Runs on the training thread. Call `begin` for each new step, and `put` with each call's metrics."""

    def __init__(
        self,
        frequency: int,
        start_step: int | None,
        max_steps: int | None,
        loaded: HookState,
    ) -> None:
        self.frequency, self.last_step = frequency, -1 if max_steps is None else max_steps - 1
        # Steps may jump, so only the checkpoint can tell which one came before the start.
        is_resumed = loaded.clock is not None and loaded.clock < (start_step or 0)
        self.step = loaded.clock if is_resumed and loaded.clock is not None else (start_step or 0) - 1
        self.is_written = False
        self.written_tags: Tags = tuple(loaded.written_tags) if is_resumed else ()  # at the last written step
        self._has_tags, self.tags_step = False, -1
        self.unwritten: list[_Call] = []

    def connect(self, sink: Sink, status: TrainingStatus) -> None:
        self._sink, self._status = sink, status

    def writes(self, previous: int, step: int) -> bool:
        """Return whether a step is written, given the one before it."""
        if (previous, step) == (-1, 1):  # steps count from 1, which is no jump
            previous = 0
        return step // self.frequency != previous // self.frequency or step == self.last_step

    def begin(self, step: int) -> None:
        self.is_written, self.step = self.writes(self.step, step), step
        self.unwritten.clear()

    def put(
        self, step: int, now: float, tags: Tags, values: Sequence[float], weight: Sequence[float]
    ) -> None:
        if self.is_written:
            is_first_call = self.tags_step != step
            self.written_tags = tags if is_first_call else tuple(dict.fromkeys(self.written_tags + tags))
            self.tags_step, self._has_tags = step, True
            self._status.first_logged = self._status.first_logged or (step, tags)
            self._sink.put(RankScalars(step, now, tags, values, weight))
            return
        call: _Call | None = (step, now, tags, values, weight)
        if tags is not self.written_tags:
            call = self._put_rare_tags(step, now, tags, values, weight)
        if call is not None:
            self.unwritten.append(call)
        if len(self.unwritten) > _MOST_KEPT_CALLS:
            self.put_last_step()

    def put_last_step(self) -> None:
        """Write what the latest step has given, if that is not written yet."""
        calls, self.unwritten, self.is_written = self.unwritten, [], True
        for call in calls:
            self._sink.put(RankScalars(*call))

    def _put_rare_tags(
        self, step: int, now: float, tags: Tags, values: Sequence[float], weight: Sequence[float]
    ) -> _Call | None:
        """Write the tags that the last written step lacked, and return the rest of the call."""
        usual = set(self.written_tags)
        if not self._has_tags and usual.isdisjoint(tags):  # nothing is known of this rank's tags yet
            self.written_tags, usual = tags, set(tags)
        self._has_tags = True
        if usual.issuperset(tags):
            return step, now, tags, values, weight
        rare, rest = (
            [place for place, tag in enumerate(tags) if (tag in usual) is it] for it in (False, True)
        )
        self._sink.put(RankScalars(step, now, *_part(tags, values, rare), weight))
        return (step, now, *_part(tags, values, rest), weight) if rest else None


def _part(tags: Tags, values: Sequence[float], places: list[int]) -> tuple[Tags, Sequence[float]]:
    """Select some tags. Their values may still be on their way from a GPU."""
    chosen = MappedValues(values, lambda arrived: [arrived[place] for place in places], len(places))
    return tuple(tags[place] for place in places), chosen

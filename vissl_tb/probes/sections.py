"""Times the parts of a step that the program names with `hook.section`."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from vissl_tb.common.records import CompletionRule, RankScalars, Reduction, Scalars
from vissl_tb.device.values import read_tag
from vissl_tb.probes.probe import Mark, Probe, ProbeContext, Step, has_passed, seconds_between

_MOST_UNREAD = 256


@dataclass(slots=True)
class _Time:
    """One section's time from one logged step to the next."""

    seconds: float = 0.0
    steps: int = 0  # in which it ran
    last_run: int = -1
    unread: deque[tuple[Mark, Mark]] = field(default_factory=deque)  # begins and ends on a GPU

    def read(self) -> bool:
        """Add the runs that the GPU has finished to `seconds`, and return whether that was all of them."""
        while self.unread and all(map(has_passed, self.unread[0])):
            seconds = seconds_between(*self.unread.popleft())
            self.seconds += math.nan if seconds is None else seconds
        return not self.unread


class _Interval(NamedTuple):
    """The sections' times between two logged steps, of which `last` is the later one."""

    last: Step
    step_ms: float
    times: dict[str, _Time]


class Section:
    """The context manager that `hook.section` returns. If it is entered inside itself, it counts once."""

    __slots__ = ("_begin", "_depth", "_name", "_owner")

    def __init__(self, name: str, owner: "Sections") -> None:
        self._name, self._owner, self._depth = name, owner, 0
        self._begin: Mark = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._begin = self._owner.mark()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            begin, self._begin = self._begin, None
            if begin is not None and exception[0] is None:
                self._owner.add(self._name, begin)

    def forget_begin(self) -> None:
        self._begin = None


class Sections(Probe):
    """Adds up each section's time, and reports its mean for each step in which it ran."""

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.every = int(context.is_reporting)
        self._status, self._clock = context.status, context.clock
        self._sections: dict[str, Section] = {}
        self._times: dict[str, _Time] = {}
        self._ended: deque[_Interval] = deque()
        self._previous: set[str] = set()
        self._steps, self._began = 0, time.perf_counter()
        self._earlier_sec: dict[str, float] = {}  # of the intervals that were put
        context.status.section_sec = self._total_sec

    def named(self, name: str) -> Section:
        """Return the section of this name. A new name is checked, because it becomes part of a tag."""
        if name not in self._sections:
            self._sections[name] = Section(read_tag(name), self)
        return self._sections[name]

    def mark(self) -> Mark:
        """Return the present time as a mark, or None if the device cannot be asked."""
        self._status.note_work()
        return self._clock.mark()

    def add(self, name: str, begin: Mark) -> None:
        """Add the time since `begin` to a section."""
        self._status.note_call()
        end = time.perf_counter() if type(begin) is float else self.mark()
        if end is None or not self.every:
            return
        own = self._times.get(name) or self._times.setdefault(name, _Time())
        if own.last_run != self._steps:
            own.last_run, own.steps = self._steps, own.steps + 1
        if type(begin) is float:
            own.seconds += end - begin
        else:
            own.unread.append((begin, end))
            if len(own.unread) > _MOST_UNREAD:
                with self.context.reporter.warn_on_error("a section"):
                    own.read()

    def on_step(self, step: Step) -> None:
        self._steps += 1
        if step.is_written:
            now = time.perf_counter()
            if self._times:
                self._ended.append(_Interval(step, 1000 * (now - self._began) / self._steps, self._times))
                self._times = {}
            elif not self._ended:
                self._previous = set()
            self._steps, self._began = 0, now
        if self._ended:
            self.emit_ready()

    def first_pending_step(self, step: int) -> int | None:
        return self._ended[0].last.number if self._ended else None

    def emit_ready(self) -> bool:
        while self._ended and all(own.read() for own in self._ended[0].times.values()):
            step, step_ms, times = self._ended.popleft()
            for name, own in times.items():
                if not math.isnan(own.seconds):  # else a part of it could not be timed
                    self._earlier_sec[name] = self._earlier_sec.get(name, 0.0) + own.seconds
                    self._put(step, name, 1000 * own.seconds / own.steps, step_ms)
            self._previous = set(times)
        return not self._ended

    def close(self) -> None:
        # A CUDA event must not wait for the garbage collector: a forked worker that freed it would abort.
        for section in self._sections.values():
            section.forget_begin()
        self.every = 0
        try:
            for own in self._times.values():  # those since the last written step
                own.read()
        finally:
            self._status.section_sec = self._total_sec().copy
            self._ended.clear()
            self._times.clear()

    def _total_sec(self) -> dict[str, float]:
        """Return each section's time so far. The monitor's thread calls this too."""
        totals = dict(self._earlier_sec)
        for name, own in list(self._times.items()):
            totals[name] = totals.get(name, 0.0) + (0.0 if math.isnan(own.seconds) else own.seconds)
        return totals

    def _put(self, step: Step, name: str, own_ms: float, step_ms: float) -> None:
        tags = (f"Speed/{name}_ms", f"Speed/{name}_slowest_ms", f"Speed/{name}_slowest_rank")
        if self.context.exchange is None:
            self.context.local_sink.put(Scalars(step.number, step.wall_time, tags, (own_ms, own_ms, 0.0)))
        else:
            values = (own_ms, step_ms, float(name in self._previous))
            share = RankScalars(
                step.number,
                step.wall_time,
                tags,
                values,
                reduction=Reduction.SECTION,
                rule=CompletionRule.LATE,
            )
            self.context.merge_sink.put(share)

"""The event log: any thread hands values in, and one writer thread encodes and stores them."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.analysis.history import ATTEMPTS_TAG, JOB_TAGS, attempts_table, history_of
from vissl_tb.core import worker
from vissl_tb.core.problems import Problems
from vissl_tb.core.worker import Goal, Item, cost_of
from vissl_tb.log.csv_mirror import CsvMirror
from vissl_tb.log.format.entries import Points
from vissl_tb.log.format.summaries import Histogram, histogram_summary, text_summary
from vissl_tb.log.notes import Stop, SubRun
from vissl_tb.log.run import Run, RunSettings
from vissl_tb.log.storage.ownership import Superseded, this_process
from vissl_tb.log.storage.projector import Embedding, Projector
from vissl_tb.log.storage.worker import StorageWorker

# A callable stands for values that are still on their way from a device. It may give None: no point.
Values = Sequence[float] | Callable[[], Sequence[float] | None]

_MAIN = ""
_SUB_RUN_NAME = re.compile(r"(?!\.)[\w.%=+~-]{1,255}", re.ASCII)
_ONE_SCALAR = 160
_REPORT_EVERY_SEC = 10.0


@dataclass(frozen=True)
class LogSettings:
    start_step: int | None
    append: bool = True
    csv: bool = False
    sync_every_sec: float = 300.0
    reports_job: bool = False  # whether to write the `Job/` tags
    stride: int = 1  # how many steps may pass without a point
    expected_end: int | None = None  # a step that the checkpoint says is in this log


class EventLog(StorageWorker):
    """One attempt at a log. No method but `flush` and `close` waits for storage.

    An inbox item is `(cost, step, wall time, tag or tags, value or values)` for scalars, and
    `(cost, None, action, heavy bytes)` for all else.
    """

    def __init__(self, directory: Path, settings: LogSettings, problems: Problems) -> None:
        super().__init__("event log", directory, settings.sync_every_sec, problems)
        self._settings = settings
        self._csv = CsvMirror(directory, settings.sync_every_sec, problems) if settings.csv else None
        self._projector = Projector(directory, settings.start_step)
        self._runs: dict[str, Run] = {}
        self._wanted_runs = {_MAIN: None}
        self._heavy_offered = self._heavy_taken = 0
        self._reported: tuple[int, float] | None = None
        self._ending: dict[str, Any] | None = None
        self._superseded = False

    def start(self) -> None:
        if self._csv is not None:
            self._csv.start()
        super().start()

    def put_scalar(self, step: int, tag: str, value: float) -> None:
        self.put((_ONE_SCALAR, step, time.time(), tag, value))

    def put_scalars(self, step: int, wall_time: float, tags: tuple[str, ...], values: Values) -> None:
        self.put((cost_of(len(tags)), step, wall_time, tags, values))

    def put_apart(
        self, step: int | None, wall_time: float, tags: tuple[str, ...], values: Values, sub_run: str = _MAIN
    ) -> None:
        """Scalars in an event of their own. A step of None is the log's last."""

        def add() -> None:
            at = max(self._runs[_MAIN].ledger.end or 0, 0) if step is None else step
            if (found := values() if callable(values) else values) is not None:
                self._add_scalars(Points(at, wall_time, tags, found), sub_run)

        self._wanted_runs[sub_run] = None
        self.put((3 * cost_of(len(tags)), None, add, 0))

    def put_event(self, event: Event, sub_run: str = _MAIN) -> None:
        self._wanted_runs[sub_run] = None
        self._put_heavy(event.ByteSize(), lambda: self._runs[sub_run].add_event(event))

    def put_histogram(
        self, step: int, wall_time: float, tag: str, histogram: Callable[[], Histogram]
    ) -> None:
        def add() -> None:
            counted = histogram()
            if len(counted.counts):
                summary = histogram_summary(tag, counted)
                self._runs[_MAIN].add_event(Event(step=step, wall_time=wall_time, summary=summary))
            if counted.non_finite:
                self._add_scalars(Points(step, wall_time, (f"{tag}/non_finite",), (counted.non_finite,)))

        self._put_heavy(32 << 10, add)

    def put_embedding(self, embedding: Embedding) -> None:
        self._put_heavy(sum(map(len, embedding.files.values())), lambda: self._projector.add(embedding))

    def flush(self, goal: Goal, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        reached = self.reach(goal, timeout)
        if self._csv is not None and (reached or goal is Goal.CLOSED):
            return self._csv.reach(goal, max(0.05, deadline - time.monotonic())) and reached
        return reached

    def close(
        self, timeout: float, ended: str = "closed", cause: str = "", last_step: int | None = None
    ) -> None:
        if not self._closing:
            self._ending = {"ended": ended, "cause": cause, "last_step": last_step}
            self.flush(Goal.CLOSED, timeout)

    def _put_heavy(self, size: int, action: Callable[[], None]) -> None:
        """Heavy records give way to scalars: they count against their room, but not the reverse."""
        if self._heavy_offered - self._heavy_taken + self._offered - self._taken > worker.INBOX_BYTES:
            self.dropped += 1
            self._overflow()
        elif self.put((0, None, action, size + 1024)):
            self._heavy_offered += size + 1024

    def _take(self, count: int) -> list[Item]:
        self._open_runs()  # after `count` was read, so that each of these items has its run
        return super()._take(count)

    def _absorb(self, items: list[Item]) -> None:
        step, wall_time = 0, 0.0
        tags: list[str] = []
        values: list[float] = []
        for item in items:
            if item[1] != step and tags:
                self._add_scalars(Points(step, wall_time, tuple(tags), values))
                tags, values = [], []
            if item[1] is None:
                self._heavy_taken += item[3]
                self._attempt_to(item[2])
                continue
            _, step, wall_time, tag, value = item
            if type(tag) is str:
                tags.append(tag)
                values.append(value)
            elif (found := self._attempt_to(value) if callable(value) else value) is not None:
                tags += tag
                values += found
        if tags:
            self._add_scalars(Points(step, wall_time, tuple(tags), values))
        if self._reported is None or time.monotonic() - self._reported[1] > _REPORT_EVERY_SEC:
            self._report_job(with_table=self._reported is None)

    def _attempt_to(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:  # a device that failed, say
            self._problems.warn(("value", type(error)), f"skipping a value that cannot be read: {error!r}")
            return None

    def _add_scalars(self, points: Points, sub_run: str = _MAIN) -> None:
        run = self._runs[sub_run]
        added = run.add_scalars(points)
        if added is not None and self._csv is not None:
            self._csv.put_points(run.directory, added)

    def _report_job(self, *, with_table: bool) -> None:
        run = self._runs[_MAIN]
        attempts = run.ledger.attempts
        step = attempts[-1].first_step if self._reported is None else attempts[-1].last_step
        if not self._settings.reports_job or step is None or (self._reported and step <= self._reported[0]):
            return
        self._reported = (step, time.monotonic())
        wall_time = attempts[-1].last_write
        self._add_scalars(Points(step, wall_time, JOB_TAGS, [*map(float, history_of(attempts)[:3])]))
        if with_table:
            summary = text_summary(ATTEMPTS_TAG, attempts_table(attempts))
            run.add_event(Event(step=step, wall_time=wall_time, summary=summary))

    def _cycle(self) -> None:
        if not self._superseded:
            try:
                super()._cycle()
                return
            except Superseded:
                self._superseded = True
                self._release()
                message = (
                    f"a later attempt has taken over {self.directory}; this process no longer writes to it"
                )
                self._problems.storage_fault("superseded", message)
        self._heavy_taken = self._heavy_offered
        super()._take(len(self._inbox))
        for ticket in self._tickets:
            ticket.settle()

    def _store(self, *, sync: bool) -> None:
        self._open_runs()
        for run in self._runs.values():
            run.store(sync=sync)
        self._projector.store()
        if self._csv is not None:
            self._csv.release_points()

    def _open_runs(self) -> None:
        settings = self._settings
        while missing := [name for name in list(self._wanted_runs) if name not in self._runs]:
            name = missing[0]
            if name != _MAIN:
                self._announce(name)
            run = Run(
                self.directory / name,
                RunSettings(settings.start_step, this_process(), settings.append),
                self._problems,
                self._runs[_MAIN].claim if name else None,
            )
            self._runs[name] = run
            if self._csv is not None:
                self._csv.put_rewind(run.directory, settings.start_step, run.ledger)
            if name == _MAIN:
                self._check_start(run)
                self._want(run.ledger.sub_runs if settings.start_step is not None else ())

    def _want(self, sub_runs: Iterable[str]) -> None:
        """The names come from disk, so they may be anything."""
        self._wanted_runs.update(dict.fromkeys(filter(_SUB_RUN_NAME.fullmatch, sub_runs)))

    def _announce(self, sub_run: str) -> None:
        """Before a sub-run exists, the main log must name it, or a resume would not rewind it."""
        main = self._runs[_MAIN]
        if sub_run not in main.ledger.sub_runs:
            main.add_note(SubRun(sub_run))
        main.store()

    def _check_start(self, run: Run) -> None:
        start, end, expected = self._settings.start_step, run.previous_end, self._settings.expected_end
        if start is None:
            return
        if start == 0 and end is not None and end >= 0:
            self._problems.warn(
                "restart",
                f"starting at step 0 supersedes the {end + 1} steps that {self.directory} holds. "
                "`vissl-tb export --attempt N` can still read them.",
            )
        skips = end is not None and start > end + max(run.ledger.stride, self._settings.stride)
        if skips or (expected is not None and (end is None or end < min(expected, start - 1))):
            ends = "is empty" if end is None else f"ends at step {end}"
            self._problems.warn("gap", f"{self.directory} {ends}, so start_step={start} leaves a gap")

    def _finish(self) -> None:
        if self._ending is not None:
            self._runs[_MAIN].check_for_damage()
            ending, self._ending = self._ending, None
            for name, run in self._runs.items():
                run.add_note(Stop(ending["ended"], ending["cause"], None if name else ending["last_step"]))
            self._report_job(with_table=True)

    def _release(self) -> None:
        for run in self._runs.values():
            run.close()

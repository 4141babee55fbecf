"""Works out what has happened to each job under a folder, and what state it is in now."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vissl_tb.analysis.curves import read_scalars, warn_of_damage
from vissl_tb.analysis.folders import logs_under
from vissl_tb.cluster.schedulers import SCHEDULERS
from vissl_tb.common.reporting import logger
from vissl_tb.common.text import utc
from vissl_tb.log.read.attempt_info import AttemptInfo, numbers_of
from vissl_tb.log.read.goodput import TimeAccount, account_time, ending_of
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.liveness import Liveness, LivenessChecker
from vissl_tb.log.read.overview import LogOverview

NEEDS_ATTENTION = ("stalled", "diverged", "failed", "killed")
# A NaN in these is no divergence. Under a loss scaler, gradients that are not finite are routine.
_NOT_METRICS = ("Speed/", "System/", "Gradient_norms/", "Training/Gradient_norm")


@dataclass
class JobReport:
    """All that is known of one job. `runs`, `why` and their JSON are made from this."""

    name: str
    log: Path
    overview: LogOverview
    history: TimeAccount
    liveness: Liveness
    is_queued: bool = False

    @property
    def training(self) -> AttemptInfo:
        """Return the last attempt that trained, or else the last of all."""
        return self.overview.training or self.overview.attempts[-1]

    @property
    def parent(self) -> tuple[str, int | None] | None:
        """For a branch, return the name of the run that it branched off, and the step."""
        first = next((attempt for attempt in self.overview.attempts[:1] if attempt.parent), None)
        return None if first is None else (os.path.normpath(Path(self.name, first.parent)), first.start_step)

    @property
    def is_unordered(self) -> bool:
        return self.overview.has_copied_history and all(attempt.foreign for attempt in self.overview.attempts)

    @property
    def state(self) -> str:
        """Return the job's state in one word. `docs/health.md` defines each."""
        if not self.overview.attempts or self.overview.attempts[-1].foreign:
            return "unknown"
        if self.liveness is Liveness.DEAD:
            return "queued" if self.is_queued else self._outcome()
        last = self.overview.attempts[-1]
        if self._has_failed(last):
            return "failed"
        if self.liveness is Liveness.FROZEN or last.time_spent.is_stalled:
            return "stalled"
        latest = (it for tag, it in self.overview.latest.items() if it and not tag.startswith(_NOT_METRICS))
        is_finite = all(math.isfinite(value) or step < (last.start_step or 0) for step, value in latest)
        return "running" if is_finite else "diverged"

    @property
    def last_step(self) -> int | None:
        # Other writers resume without a rewind, so the ledger's end may be a step that they abandoned.
        attempts = self.overview.attempts
        is_foreign = attempts and attempts[-1].foreign and not self.is_unordered
        step = attempts[-1].last_step if is_foreign else self.overview.end
        return None if step == -1 else step

    @property
    def max_steps(self) -> int | None:
        return self.training.max_steps if self.overview.attempts else None

    @property
    def eta_hours(self) -> float | None:
        latest = self.overview.latest.get("Speed/ETA_hours")
        return latest[1] if latest and self.state in ("running", "diverged") else None

    def endings(self) -> list[str]:
        """Return how each attempt ended."""
        last = self.overview.attempts[-1:]
        is_alive = self.liveness is not Liveness.DEAD
        return [ending_of(it, alive=is_alive and it is last[0]) for it in self.overview.attempts]

    def latest(self, tag: str) -> float | None:
        """Return a tag's newest surviving value, or None."""
        if (point := self.overview.latest.get(tag)) is not None:
            return point[1]
        # A rewind took its newest point, and only the curve knows the one before.
        curve = read_scalars(self.log).get(tag) if tag in self.overview.latest else None
        return curve[-1][1] if curve else None

    def as_json(self, metrics: Sequence[str] = ()) -> dict[str, Any]:
        """Return the job as `runs --json` prints it. These keys are public."""
        attempts, history = self.overview.attempts, self.history
        values = {tag: self.latest(tag) for tag in metrics}
        return {
            "run": self.name,
            "log_dir": str(self.log.resolve()),
            "state": self.state,
            "parent": self.parent and dict(zip(("run", "step"), self.parent, strict=True)),
            "last_step": self.last_step,
            "max_steps": self.max_steps,
            "last_write": utc(attempts[-1].last_write) if attempts else None,
            "eta_hours": self.eta_hours,
            "world_size": self.training.world_size if attempts else None,
            "gpu_hours": history.gpu_hours,
            "restarts": history.restarts,
            "steps_redone": history.steps_redone,
            "goodput": history.goodput,
            "seconds": vars(history.seconds),
            # JSON has no NaN, so it is given as text.
            "metrics": {
                tag: it if it is None or math.isfinite(it) else str(it) for tag, it in values.items()
            },
            "alerts": [
                {name: getattr(alert, name) for name in ("kind", "step", "ranks", "hosts", "message")}
                for alert in self.overview.alerts
            ],
            "attempts": [
                {
                    "started": utc(attempt.started),
                    "host": attempt.host,
                    "start_step": attempt.start_step,
                    "last_step": attempt.last_step,
                    "steps_lost": lost,
                    "ended": ended,
                    "cause": attempt.cause,
                }
                for attempt, lost, ended in zip(attempts, history.steps_lost, self.endings(), strict=True)
            ],
        }

    def _outcome(self) -> str:
        """Return the state of a job whose writer is gone."""
        attempt = self.training
        if self._has_failed(attempt):
            return "failed"
        if attempt.ended != "closed":
            return "signalled" if attempt.ended else "killed"
        return "finished" if attempt.has_finished(self.overview.end) else "stopped"

    def _has_failed(self, attempt: AttemptInfo) -> bool:
        attempts = self.overview.attempts
        numbers = next(
            numbers for numbers, it in zip(numbers_of(attempts), attempts, strict=True) if it is attempt
        )
        has_alert = any(
            alert.kind == "failure" and alert.attempt in numbers for alert in self.overview.alerts
        )
        return has_alert or (attempt.ended == "closed" and bool(attempt.cause))


def job_reports(folder: Path) -> list[JobReport]:
    """Report on every log under a folder. Each scheduler is asked only once which jobs it holds."""
    checker, found = LivenessChecker(), []
    for log in logs_under(folder):
        try:
            found.append(
                _summary(log, str(log.relative_to(folder)) if log != folder else log.resolve().name, checker)
            )
        except OSError as error:
            logger.warning("vissl_tb: skipping %s: %s", log, error)
    ended = defaultdict(list)
    for summary in found:
        if summary.state in ("signalled", "killed", "failed", "stopped"):
            ended[summary.training.scheduler].append(summary)
    for row in SCHEDULERS:
        if row.waiting is not None and ended[row.name]:
            waiting = row.waiting({summary.training.job_id for summary in ended[row.name]})
            for summary in ended[row.name]:
                summary.is_queued = summary.training.job_id in waiting
    return found


def _summary(log: Path, name: str, checker: LivenessChecker) -> JobReport:
    index = load_index(log, warn_of_damage)
    attempts, liveness = index.overview.attempts, Liveness.DEAD
    if attempts and not (attempts[-1].ended or attempts[-1].foreign):
        liveness = checker.liveness(attempts[-1], log / index.end.file)
    return JobReport(name, log, index.overview, account_time(attempts), liveness)

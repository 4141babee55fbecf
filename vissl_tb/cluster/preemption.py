"""Describes what a scheduler's signals mean, and how a job asks it for another start."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, Signals

from vissl_tb.common.reporting import logger

# Set by `launch`: how many requeues the job may ask for, and a file that grows by a byte with each.
MAX_REQUEUES_VARIABLE = "VISSL_TB_MAX_REQUEUES"
REQUEUE_COUNT_FILE_VARIABLE = "VISSL_TB_REQUEUE_TALLY"


@dataclass(frozen=True)
class Preemption:
    """How one scheduler ends jobs.

    After one of `final_signals`, the scheduler has decided the job's fate. After any other signal, the job
    must ask to be requeued: `requeue` is a function that asks, or an exit code that does.
    """

    final_signals: tuple[Signals, ...] = ()  # beside TERM
    warning_signals: tuple[Signals, ...] = ()  # beside USR1 and USR2
    requeue: Callable[[], object] | int | None = None
    before_final_exit: Callable[[], None] | None = None
    is_being_ended: Callable[[], bool] | None = None  # tells a real SIGTERM from one that is a warning

    @property
    def signals(self) -> tuple[Signals, ...]:
        return tuple(dict.fromkeys((SIGTERM, SIGUSR1, SIGUSR2, *self.final_signals, *self.warning_signals)))

    def is_final(self, number: int) -> bool:
        is_named = number in (SIGTERM, SIGINT, SIGHUP, SIGQUIT, *self.final_signals)
        return is_named and number not in self.warning_signals

    def request_requeue(self) -> int | None:
        """Ask for a requeue, on one rank. Return the code to exit with, 0 for any, or None if that failed."""
        if self.requeue is None:
            logger.warning(
                "vissl_tb: this job cannot requeue itself; give PreemptionGuard a `requeue` function"
            )
        elif _within_limit():
            if isinstance(self.requeue, int):
                return self.requeue
            return None if self.requeue() is False else 0
        return None


LOCAL_EXECUTOR = Preemption(requeue=144)  # submitit restarts a job whose task exits with this


def under_local_executor() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "local"


def _within_limit() -> bool:
    """Count one more requeue, and return whether `SLURM.MAX_REQUEUES` allows it."""
    if REQUEUE_COUNT_FILE_VARIABLE in os.environ:
        with suppress(OSError), Path(os.environ[REQUEUE_COUNT_FILE_VARIABLE]).open("ab") as count_file:
            if count_file.tell() >= int(os.environ[MAX_REQUEUES_VARIABLE]):
                logger.warning("vissl_tb: not requeueing, as SLURM.MAX_REQUEUES is %d", count_file.tell())
                return False
            count_file.write(b".")
    return True

"""Takes the common calls of `on_step` and `log` with one guard and one record.

A training step empties the CPU's caches, so what a call costs after it is its number of Python calls.
This does in ten calls what the general path in `hook.py` does in thirty, and declines all that is unusual.
`tests/api/test_short_path.py` gives both paths the same calls, and counts these.
"""

import math
import threading
import time
from typing import Any

from vissl_tb.api.hook_attempt import HookAttempt
from vissl_tb.common.records import (
    INT64_LIMIT,
    UNIT_WEIGHT,
    CompletionRule,
    PackedStep,
    RankScalars,
    Tags,
    scalars_size,
)
from vissl_tb.device.cuda import UnreadableTensor, gpu
from vissl_tb.device.values import read_number
from vissl_tb.probes.learning_rates import rate_tag, rates_of


class ShortPath:
    """Serves a job of one process with no GPU. Each method returns whether it has taken the call.

    It takes only flat dicts of numbers with the keys that the general path has last checked.
    """

    def __init__(self, attempt: HookAttempt) -> None:
        assert attempt.log is not None
        self._training, self._put = attempt, attempt.log.put_quickly
        self.log_tags: Tags = ()
        self._step_tags: Tags = ()
        self._all_tags: Tags = ()  # with the built-in ones, since one record holds them all
        self._has_batch_size, self._rate_count, self._size = False, 0, 0

    def expect_steps_like(self, tags: Tags, batch_size: Any) -> None:
        """Note what the general path of `on_step` has just been given. With no tags, expect nothing."""
        probes, optimizer = self._training.probes, self._training.setup.optimizer
        if not tags:
            self._step_tags, probes.idle_until = (), 0
            return
        self._has_batch_size = batch_size is not None
        self._rate_count = 0 if optimizer is None else len(optimizer.param_groups)
        speed_tags = probes.prepare_short_path(has_images=self._has_batch_size)
        built_in = (*map(rate_tag, range(self._rate_count)), *speed_tags)
        is_usual = speed_tags and tags == self._training.steps.written_tags and set(tags).isdisjoint(built_in)
        self._step_tags, self._all_tags = tags if is_usual else (), tags + built_in
        self._size = scalars_size(len(self._all_tags))

    def on_step(self, step: Any, metrics: Any, batch_size: Any) -> bool:
        attempt, tags = self._training, self._step_tags
        steps, status, probes = attempt.steps, attempt.status, attempt.probes
        if not (
            type(step) is int
            and steps.step < step < probes.idle_until
            and type(metrics) is dict
            and tuple(metrics) == tags
            and tags
            and (
                type(batch_size) is int and 0 < batch_size < INT64_LIMIT
                if self._has_batch_size
                else batch_size is None
            )
            and status.saving_since is None
            and attempt.reporter.pending_error is None
            and not (gpu.is_built and probes.uses_gpu())
        ):
            return False
        rates = probes.rates or (rates_of(attempt.setup.optimizer) if self._rate_count else ())
        values = _floats(metrics.values(), rates)
        if values is None or len(rates) != self._rate_count:
            return False
        now, weight = time.time(), (float(batch_size),) if self._has_batch_size else UNIT_WEIGHT
        own = values[: len(tags)]
        if tags is not status.latest_finite_tags or not math.isfinite(sum(own)):
            status.inspect(step, tags, own, weight)
        # This is `steps.writes`, inlined.
        is_written = step // steps.frequency != steps.step // steps.frequency or step == steps.last_step
        speeds = probes.speed.on_short_step(step, weight[0] if self._has_batch_size else None, is_written)
        if is_written:
            steps.unwritten, steps.tags_step = [], step
            status.first_logged = status.first_logged or (step, tags)
            attempt.last_logged = step if step > attempt.last_logged else attempt.last_logged
            self._put(PackedStep((step, now, self._all_tags, values + speeds, weight)), self._size)
        else:
            steps.unwritten = [(step, now, tags, own, weight)]
        attempt.clock = steps.step = step
        steps.is_written, probes.rates, probes.backward = is_written, None, None
        status.stepped(step, now)
        return True

    def log(self, step: Any, metrics: Any) -> bool:
        attempt, tags = self._training, self.log_tags
        status = attempt.status
        if not (
            type(step) is int
            and attempt.saved_step < step < INT64_LIMIT
            and type(metrics) is dict
            and tuple(metrics) == tags
            and tags
            and status.saving_since is None
            and attempt.reporter.pending_error is None
            and threading.get_ident() == status.thread_id
            and not (attempt.closed or (gpu.is_built and attempt.probes.uses_gpu()))
            and (values := _floats(metrics.values(), ())) is not None
        ):
            return False
        status.call_count += 1
        if tags is not status.latest_finite_tags or not math.isfinite(sum(values)):
            status.inspect(step, tags, values, UNIT_WEIGHT)
        record = RankScalars(step, time.time(), tags, values)
        record.rule, record.clock = CompletionRule.LOG, attempt.clock
        self._put(record, scalars_size(len(tags)))
        attempt.last_logged = step if step > attempt.last_logged else attempt.last_logged
        return True


def _floats(metrics: Any, rates: Any) -> tuple[float, ...] | None:
    """Return all values as floats, or None if one is no number on the host."""
    values = []
    for value in (*metrics, *rates):
        if type(value) is not float:
            try:
                value = read_number("", value)
            except (TypeError, UnreadableTensor, ValueError):
                return None
            if type(value) is not float:
                return None
        values.append(value)
    return tuple(values)

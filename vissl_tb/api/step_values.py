"""Sends each step's metrics and amounts towards rank 0's accumulator, for `AGGREGATE` and `LOG_TOTALS`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from vissl_tb.api.attempt import LogTarget
from vissl_tb.cluster.jobs import parent_of_branch
from vissl_tb.common.records import AMOUNT_TAGS, CompletionRule, Reduction, Sink, StepValues, Tags
from vissl_tb.config.options import Options
from vissl_tb.device.values import Number, read_values
from vissl_tb.log.write.ownership import SumSettings


def sum_settings(
    options: Options, target: LogTarget, is_written: Callable[[int, int], bool]
) -> SumSettings | None:
    """Return what the accumulator needs, or None if there is nothing to accumulate."""
    if not (options.aggregate or options.log_totals) or not options.ordered:
        return None
    parent = parent_of_branch(options) and Path(
        os.path.normpath(target.directory / parent_of_branch(options))
    )
    earlier_logs = [log for log in (parent, target.checkpoints_log) if isinstance(log, Path)]
    return SumSettings(options.aggregate, options.log_totals, is_written, earlier_logs)


class StepValueSender:
    """Runs on the training thread. Values on a GPU travel as all others do, with no wait."""

    def __init__(self, sink: Sink, settings: SumSettings) -> None:
        self._sink, self._sends_metrics = sink, bool(settings.statistics)
        self._calls, self._step = 0.0, -1
        self._tags: Tags = ()
        self._sent_tags: Tags = ()

    def put_metrics(
        self,
        step: int,
        wall_time: float,
        tags: Tags,
        values: Sequence[float],
        weight: Sequence[float],
        rule: CompletionRule = CompletionRule.STEP,
    ) -> None:
        if not self._sends_metrics:
            return
        if tags is not self._tags:
            self._tags, self._sent_tags = tags, tuple(f"{tag}/" for tag in tags)
        self._sink.put(
            StepValues(step, wall_time, self._sent_tags, values, weight, Reduction.STEP_MEAN, rule)
        )

    def put_amounts(
        self,
        step: int,
        wall_time: float,
        samples: Number | None,
        tokens: Number | None,
        rule: CompletionRule = CompletionRule.STEP,
    ) -> None:
        """Put a step's amounts. Call this at every step, even with none, since it also marks the step."""
        is_first = float(step != self._step)  # of the calls for this step
        self._calls, self._step = self._calls + is_first, step
        amounts = (0.0 if samples is None else samples, 0.0 if tokens is None else tokens)
        given = (
            *amounts,
            float(samples is not None),
            float(tokens is not None),
            is_first,
            is_first * self._calls,
        )
        values = read_values(AMOUNT_TAGS, given)
        self._sink.put(
            StepValues(step, wall_time, AMOUNT_TAGS, values, reduction=Reduction.STEP_SUM, rule=rule)
        )

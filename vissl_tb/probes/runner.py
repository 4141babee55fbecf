"""Runs all the probes of one attempt. If a probe raises, that costs a warning and the others go on."""

import time
from dataclasses import replace
from typing import Any

from vissl_tb.common.records import INT64_LIMIT, Scalars, Tags
from vissl_tb.device.cuda import gpu
from vissl_tb.probes.learning_rates import LearningRates, OptimizerWatch, has_final_gradients, rates_of
from vissl_tb.probes.model import Activations, Norms, ParameterHistograms
from vissl_tb.probes.probe import Backward, Probe, ProbeContext, Step, TrainingSetup
from vissl_tb.probes.sections import Section, Sections
from vissl_tb.probes.speed import Memory, Speed

PROBES: tuple[type[Probe], ...] = (Speed, LearningRates, Memory, Norms, ParameterHistograms, Activations)
_POLL_SEC = 0.001


class ProbeRunner:
    """Makes each of the `PROBES`, and calls them at the steps that they have asked for."""

    def __init__(self, context: ProbeContext) -> None:
        self._reporter, self._clock, self._local_sink = context.reporter, context.clock, context.local_sink
        self._context = context
        self._sections: Sections | None = None
        self.backward: Backward | None = None
        self._watch: OptimizerWatch | None = None
        self.rates: list[Any] | None = None
        self._probes: list[Probe] = []
        self._stepping: list[Probe] = []
        for kind in PROBES:
            with self._reporter.warn_on_error(f"the probe {kind.__name__}"):
                self._probes.append(kind(context))
        self.speed = next(probe for probe in self._probes if isinstance(probe, Speed))
        self._sort()

    def prepare_short_path(self, *, has_images: bool) -> Tags:
        """Set `idle_until`, and return the tags of `Speed.on_short_step`, or none if that cannot be used."""
        step = self._context.status.step or 0
        periods = [it.every for it in self._stepping if not (it is self.speed or it.follows_written_steps)]
        self.idle_until = min([INT64_LIMIT, *(step - step % every + every for every in periods)])
        is_settled = self._watch is None or self._watch.is_settled
        return self.speed.short_step_tags(has_images=has_images) if is_settled else ()

    def uses_gpu(self) -> bool:
        return self._clock.device is not None

    def section(self, name: str) -> Section:
        if self._sections is None:  # until then, steps pay nothing for it
            self._sections = Sections(self._context)
            self._probes.append(self._sections)
            self._sort()
        return self._sections.named(name)

    def _sort(self) -> None:
        self.idle_until = 0  # before this step, only the speed and the learning rates are due
        self._gradient_periods = [it.every for it in self._probes if it.every > 0 and it.measures_gradients]
        self._stepping = [probe for probe in self._probes if probe.every > 0]
        self._late = [
            probe for probe in self._probes if type(probe).first_pending_step is not Probe.first_pending_step
        ]

    def watch_optimizer(self) -> None:
        """Take the rates and the gradients as the optimizer gets them, whatever the loop does afterwards."""
        if hasattr(optimizer := self._context.training.optimizer, "register_step_pre_hook"):
            self._watch = OptimizerWatch(optimizer, self._before_optimizer_step)

    def on_backward(self, backward: Backward) -> None:
        self.backward = backward
        for probe in self._stepping:
            if not probe.follows_written_steps and backward.number % probe.every == 0:
                with self._reporter.warn_on_error(_name_of(probe)):
                    probe.on_backward(backward)
        if backward.has_learning_rates and self._context.training.optimizer is not None:
            self.rates = rates_of(self._context.training.optimizer)

    def _before_optimizer_step(self, optimizer: Any, closure: object) -> None:
        self.rates = rates_of(optimizer)
        status = self._context.status
        step = (self._context.training.start_step or 0) if status.step is None else status.step + 1
        if step < self.idle_until:
            return
        # Only `on_step` can tell a step that jumps.
        for every in self._gradient_periods:
            is_due = step % every == 0 and self.backward is None and status.step_size == 1
            if is_due and has_final_gradients(optimizer, closure):
                self.on_backward(Backward(step))

    def on_step(self, step: Step) -> None:
        if self._watch is not None and not self._watch.is_settled:
            self._watch.on_step()
        if self.backward is not None:
            backward, self.backward = self.backward, None
            step.backward = backward if backward.number == step.number else None
        step.rates, self.rates = self.rates, None
        for probe in self._stepping:
            if probe.follows_written_steps:
                is_due = step.is_written
            else:
                is_due = step.number % probe.every == 0 and (step.is_new or probe.counts_calls)
            if is_due:
                try:  # `warn_on_error` would double this loop's time
                    probe.on_step(step)
                except Exception as error:
                    self._reporter.warn_of_error(_name_of(probe), error)
        if scalars := step.scalars:
            self._local_sink.put(
                Scalars(step.number, step.wall_time, tuple(scalars), tuple(scalars.values()))
            )

    def on_epoch_end(self, step: int) -> None:
        for probe in self._probes:
            with self._reporter.warn_on_error(_name_of(probe)):
                probe.on_epoch_end(step)

    def last_complete_step(self, step: int) -> int:
        """Return the last step, up to this one, to which no probe will add anything."""
        done = step
        for probe in self._late:
            if (owed := probe.first_pending_step(step)) is not None and owed <= done:
                done = owed - 1
        return done

    def emit_ready(self, seconds: float) -> None:
        """Wait up to `seconds` for the probes' pending measurements. It only polls, so a GPU may be stuck."""
        deadline = time.monotonic() + seconds
        for probe in self._late:
            with self._reporter.warn_on_error(_name_of(probe)):
                while not gpu.is_capturing() and not probe.emit_ready() and time.monotonic() < deadline:
                    time.sleep(_POLL_SEC)

    def close(self) -> None:
        """Close the probes, and drop all references to the model."""
        for probe in self._probes:
            with self._reporter.warn_on_error(_name_of(probe)):
                probe.close()
        self._probes, self._stepping, self._late, self.idle_until = [], [], [], 0
        self._context, self._sections = replace(self._context, training=TrainingSetup(None)), None
        if self._watch is not None:
            self._watch.close()
        self.backward = self._watch = self.rates = None
        self._clock.close()


def _name_of(probe: Probe) -> str:
    return f"the probe {type(probe).__name__}"

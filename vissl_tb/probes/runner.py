"""Runs all the probes of one attempt. If a probe raises, that costs a warning and the others go on."""

import time
from dataclasses import replace

from vissl_tb.common.records import Scalars
from vissl_tb.device.cuda import gpu
from vissl_tb.probes.activations import Activations
from vissl_tb.probes.histograms import ParameterHistograms
from vissl_tb.probes.learning_rates import LearningRates
from vissl_tb.probes.memory import Memory
from vissl_tb.probes.norms import Norms
from vissl_tb.probes.probe import Backward, Probe, ProbeContext, Step, TrainingSetup
from vissl_tb.probes.sections import Section, Sections
from vissl_tb.probes.speed import Speed

PROBES: tuple[type[Probe], ...] = (Speed, LearningRates, Memory, Norms, ParameterHistograms, Activations)
_POLL_SEC = 0.001


class ProbeRunner:
    """Makes each of the `PROBES`, and calls them at the steps that they have asked for."""

    def __init__(self, context: ProbeContext) -> None:
        self._reporter, self._clock, self._local_sink = context.reporter, context.clock, context.local_sink
        self._context = context
        self._sections: Sections | None = None
        self._backward: Backward | None = None
        self._probes: list[Probe] = []
        for kind in PROBES:
            with self._reporter.warn_on_error(f"the probe {kind.__name__}"):
                self._probes.append(kind(context))
        self._sort()

    def section(self, name: str) -> Section:
        if self._sections is None:  # until then, steps pay nothing for it
            self._sections = Sections(self._context)
            self._probes.append(self._sections)
            self._sort()
        return self._sections.named(name)

    def _sort(self) -> None:
        self._stepping = [probe for probe in self._probes if probe.every > 0]
        self._late = [
            probe for probe in self._probes if type(probe).first_pending_step is not Probe.first_pending_step
        ]

    def on_backward(self, backward: Backward) -> None:
        self._backward, is_last = backward, backward.number + 1 == self._context.training.max_steps
        for probe in self._stepping:
            if backward.number % probe.every == 0 or (is_last and probe.follows_written_steps):
                with self._reporter.warn_on_error(_name_of(probe)):
                    probe.on_backward(backward)

    def on_step(self, step: Step) -> None:
        if self._backward is not None:
            backward, self._backward = self._backward, None
            step.backward = backward if backward.number == step.number else None
        for probe in self._stepping:
            if step.number % probe.every == 0 or (step.is_written and probe.follows_written_steps):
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
        self._probes, self._stepping, self._late = [], [], []
        self._context, self._sections = replace(self._context, training=TrainingSetup(None)), None
        self._backward = None
        self._clock.close()


def _name_of(probe: Probe) -> str:
    return f"the probe {type(probe).__name__}"

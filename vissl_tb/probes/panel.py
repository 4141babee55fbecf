"""All probes of one attempt. A fault in one stays there."""

from vissl_tb.probes.activations import Activations
from vissl_tb.probes.histograms import ParameterHistograms
from vissl_tb.probes.learning_rates import LearningRates
from vissl_tb.probes.memory import Memory
from vissl_tb.probes.probe import Context, Probe, Step
from vissl_tb.probes.speed import Speed

PROBES: tuple[type[Probe], ...] = (Speed, LearningRates, Memory, ParameterHistograms, Activations)


class Panel:
    def __init__(self, context: Context) -> None:
        self._problems = context.problems
        self._probes: list[Probe] = []
        for kind in PROBES:
            with self._problems.shield(f"the probe {kind.__name__}"):
                self._probes.append(kind(context))
        self._stepping = [probe for probe in self._probes if probe.every > 0]

    def on_step(self, step: Step) -> None:
        for probe in self._stepping:
            if step.number % probe.every == 0:
                try:  # `shield` would double this loop's time
                    probe.on_step(step)
                except Exception as error:
                    self._problems.skip(_name_of(probe), error)

    def on_epoch_end(self, step: int) -> None:
        for probe in self._probes:
            with self._problems.shield(_name_of(probe)):
                probe.on_epoch_end(step)

    def close(self) -> None:
        """Lets the model go."""
        for probe in self._probes:
            with self._problems.shield(_name_of(probe)):
                probe.close()
        self._probes, self._stepping = [], []


def _name_of(probe: Probe) -> str:
    return f"the probe {type(probe).__name__}"

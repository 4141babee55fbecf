from vissl_tb.probes import runner
from vissl_tb.probes.probe import Probe

from support.logs import accumulator, curves


class Faulty(Probe):
    every = 1

    def on_step(self, step):
        raise KeyError("a bug")


def test_a_fault_in_one_probe_stays_there(started, log_dir, monkeypatch, warned):
    monkeypatch.setattr(runner, "PROBES", (Faulty, *runner.PROBES))
    with started() as hook:
        for step in range(2):
            hook.on_step(step, {"loss": 1})
    assert curves(log_dir) == {"loss": [(0, 1), (1, 1)]}
    assert len(accumulator(log_dir).Scalars("Speed/Batch_processing_time_ms")) == 2
    assert len(warned()) == len(warned("Faulty")) == 1

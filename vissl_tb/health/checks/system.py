"""The `System/` tags: each rank samples its CPU, memory and GPU, and rank 0 writes the mean and the worst.

The GPU is read through NVML, which is not CUDA, so any thread may call it.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from statistics import fmean
from typing import Any

from vissl_tb.common.records import Scalars
from vissl_tb.health.context import HealthCheck, HealthContext, RankQuery
from vissl_tb.health.job_resources import cpu_percent, memory_percent
from vissl_tb.health.status import TrainingStatus

_THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80  # by the power cap, by heat, or by the hardware's brakes
_UTILIZATION = "GPU_utilization_percent"  # the one field whose worst is its lowest


class SystemSampler:
    """Reads this rank's CPU, memory and GPU use. A field that fails once is not read again."""

    def __init__(self, status: TrainingStatus) -> None:
        self._status = status
        self._of_host: dict[str, Callable[[], float]] = {
            "CPU_percent": cpu_percent,
            "Host_memory_percent": memory_percent,
        }

    def prime(self) -> None:
        """Start the CPU's counter, since its first reading has nothing to compare with."""
        with suppress(Exception):
            cpu_percent()

    def sample(self) -> dict[str, float]:
        found = {}
        for fields in (self._of_host, self._of_gpu if self._status.gpu_uuid else {}):
            for name, read in list(fields.items()):
                try:
                    found[name] = float(read())
                except Exception:
                    del fields[name]
        return found

    @cached_property
    def _of_gpu(self) -> dict[str, Callable[[], float]]:
        try:
            import pynvml

            pynvml.nvmlInit()
            # By UUID, because NVML numbers GPUs in its own way.
            gpu: Any = pynvml.nvmlDeviceGetHandleByUUID(self._status.gpu_uuid)
        except Exception:
            return {}
        return {
            _UTILIZATION: lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "GPU_power_W": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "GPU_temperature_C": lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
            "GPU_throttled": lambda: bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) & _THROTTLED),
        }


class SystemTags(HealthCheck):
    """Queries all ranks every `log_system_every_sec`, and writes the fields that every rank has given."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._asked_at = time.monotonic()
        self._query: RankQuery | None = None
        self._step = -1

    def on_tick(self) -> None:
        context = self.context
        period, step = context.options.log_system_every_sec, context.status.step
        if not period or step is None or step <= self._step:
            return
        if self._query is None:
            if time.monotonic() - self._asked_at >= period and not context.is_asking:
                self._asked_at, self._query = time.monotonic(), context.ask("system")
        elif context.is_over(self._query):
            query, self._query, self._step = self._query, None, step
            if query.answers and not context.silent(query):
                found = _mean_and_worst([report.numbers for report in query.answers.values()])
                context.log.put(Scalars(step, time.time(), tuple(found), tuple(found.values())))


def _mean_and_worst(samples: list[dict[str, float]]) -> dict[str, float]:
    found = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples if name in sample]
        if len(values) == len(samples):
            found[f"System/{name}_mean"] = fmean(values)
            found[f"System/{name}_worst"] = min(values) if name == _UTILIZATION else max(values)
    return found

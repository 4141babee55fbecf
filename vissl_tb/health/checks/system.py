"""The `System/` tags. NVML is not CUDA, so any thread may ask it."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from statistics import fmean
from typing import Any

import psutil

from vissl_tb.common.records import Scalars
from vissl_tb.health.context import HealthCheck, HealthContext, RankQuery
from vissl_tb.health.status import TrainingStatus

_THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80  # by the power cap, by heat, or by the hardware's brakes
_UTILIZATION = "GPU_utilization_percent"  # the one field whose worst is its lowest


class SystemSampler:
    """A field that fails once is dropped."""

    def __init__(self, status: TrainingStatus) -> None:
        self._status = status
        self._of_host: dict[str, Callable[[], float]] = {
            "CPU_percent": psutil.cpu_percent,  # since the call before
            "Host_memory_percent": lambda: psutil.virtual_memory().percent,
        }

    def prime(self) -> None:
        """The first reading of the CPU has nothing to compare with."""
        with suppress(Exception):
            psutil.cpu_percent()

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
            gpu: Any = pynvml.nvmlDeviceGetHandleByUUID(
                self._status.gpu_uuid
            )  # NVML numbers GPUs its own way
        except Exception:
            return {}
        return {
            _UTILIZATION: lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "GPU_power_W": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "GPU_temperature_C": lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
            "GPU_throttled": lambda: bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) & _THROTTLED),
        }


class SystemTags(HealthCheck):
    """A field is written only if every rank gave it."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._asked_at = time.monotonic()
        self._call: RankQuery | None = None
        self._step = -1

    def on_tick(self) -> None:
        context, period, step = (
            self.context,
            self.context.options.log_system_every_sec,
            self.context.status.step,
        )
        if not period or step is None or step <= self._step:
            return
        if self._call is None:
            if time.monotonic() - self._asked_at >= period and not context.is_asking:
                self._asked_at, self._call = time.monotonic(), context.ask("system")
        elif context.is_over(self._call):
            call, self._call, self._step = self._call, None, step
            samples, found = [report.numbers for report in call.answers.values()], {}
            for name in samples[0] if samples and not context.silent(call) else ():
                if len(values := [it[name] for it in samples if name in it]) == len(samples):
                    found[f"System/{name}_mean"] = fmean(values)
                    found[f"System/{name}_worst"] = min(values) if name == _UTILIZATION else max(values)
            context.log.put(Scalars(step, time.time(), tuple(found), tuple(found.values())))

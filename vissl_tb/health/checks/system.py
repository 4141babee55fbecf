"""The `System/` tags. NVML is not CUDA, so any thread may ask it."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from statistics import fmean
from typing import Any

import psutil

from vissl_tb.common.records import Scalars
from vissl_tb.health.context import Desk, RollCall, Watch
from vissl_tb.health.status import Vitals

_THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80  # by the power cap, by heat, or by the hardware's brakes
_UTILIZATION = "GPU_utilization_percent"  # the one field whose worst is its lowest


class Sampler:
    """A field that fails once is dropped."""

    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals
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
        for fields in (self._of_host, self._of_gpu if self._vitals.gpu_uuid else {}):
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
                self._vitals.gpu_uuid
            )  # NVML numbers GPUs its own way
        except Exception:
            return {}
        return {
            _UTILIZATION: lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "GPU_power_W": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "GPU_temperature_C": lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
            "GPU_throttled": lambda: bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu) & _THROTTLED),
        }


class SystemTags(Watch):
    """A field is written only if every rank gave it."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._asked_at = time.monotonic()
        self._call: RollCall | None = None
        self._step = -1

    def on_tick(self) -> None:
        desk, period, step = self.desk, self.desk.options.log_system_every_sec, self.desk.vitals.step
        if not period or step is None or step <= self._step:
            return
        if self._call is None:
            if time.monotonic() - self._asked_at >= period and not desk.is_asking:
                self._asked_at, self._call = time.monotonic(), desk.ask("system")
        elif desk.is_over(self._call):
            call, self._call, self._step = self._call, None, step
            samples, found = [report.numbers for report in call.answers.values()], {}
            for name in samples[0] if samples and not desk.silent(call) else ():
                if len(values := [it[name] for it in samples if name in it]) == len(samples):
                    found[f"System/{name}_mean"] = fmean(values)
                    found[f"System/{name}_worst"] = min(values) if name == _UTILIZATION else max(values)
            desk.log.put(Scalars(step, time.time(), tuple(found), tuple(found.values())))

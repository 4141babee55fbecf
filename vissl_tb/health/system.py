"""The `System/` tags: each rank samples the job's own CPUs, memory and GPU, and rank 0 writes the results.

The GPU is read through NVML, which is not CUDA, so any thread may call it.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from vissl_tb.common.records import Scalars
from vissl_tb.health.context import HealthCheck, HealthContext, RankQuery
from vissl_tb.health.status import TrainingStatus

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# For version 2 and version 1 of cgroups: the files of the limit and of the use, and the file cache's field.
_V2 = ("memory.max", "memory.current", "file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")
# By heat, or by the hardware's brakes. The power cap, 0x4, is left out, as any busy GPU reaches it.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80
_UTILIZATION = "GPU_utilization_percent"  # the one field whose worst is its lowest


def cpu_percent() -> float:
    """Return the mean use of the CPUs that this process may run on, since the last call on this thread."""
    by_cpu = psutil.cpu_percent(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(by_cpu))
    return fmean(by_cpu[index] for index in allowed)


def memory_percent() -> float:
    """Return the use of the memory limit that is nearest to killing the job: a cgroup's, or the node's."""
    node = psutil.virtual_memory()
    percents = []
    for folder, (limit_name, use_name, cache_name) in _own_cgroups():
        with suppress(OSError, ValueError):  # the limit is "max" if there is none
            limit, use = (int((folder / name).read_text()) for name in (limit_name, use_name))
            fields = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # The kernel frees cached files before it kills, but not shared memory, which loaders use.
            cache = int(fields.get(cache_name, 0)) - int(fields.get("total_shmem", fields.get("shmem", 0)))
            if 0 < limit < node.total:
                percents.append(100 * (use - max(0, cache)) / limit)
    return max(percents, default=node.percent)


def _own_cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """Yield this process's memory cgroup and all its ancestors. SLURM puts the limit on one of those."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            root, names = (CGROUPS / "memory", _V1) if controllers else (CGROUPS, _V2)
            own = Path(name.lstrip("/"))
            yield from ((root / path, names) for path in (own, *own.parents))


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
        # CUDA 14 is to remove the last two calls, but older drivers lack their successors.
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

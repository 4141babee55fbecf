"""Reads how much of the job's own CPUs and memory is in use. A job often has only a part of its node."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# For version 2 and version 1 of cgroups: the files of the limit and of the use, and the file cache's field.
_V2 = ("memory.max", "memory.current", "file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")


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

"""Counts which hosts the alerts of some jobs have blamed, for `vissl-tb runs --hosts`."""

import ipaddress
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vissl_tb.analysis.jobs import Job
from vissl_tb.common.text import printable
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempts import numbers_of

_KINDS = ("failure", "stall", "slow", "non_finite")
_ATTEMPTS_TO_EXCLUDE = 2


@dataclass
class HostRecord:
    """The alerts that have blamed one host."""

    alerts: Counter[str] = field(default_factory=Counter)  # by kind
    attempts: set[tuple[str, int]] = field(default_factory=set)  # as a job's name and a number

    @property
    def jobs(self) -> int:
        return len({name for name, _ in self.attempts})


def blamed_hosts(jobs: Sequence[Job]) -> dict[str, HostRecord]:
    """Return each blamed host's record, the worst first."""
    records: defaultdict[str, HostRecord] = defaultdict(HostRecord)
    for job in jobs:
        for alert in job.run.overview.alerts:
            for host in alert.hosts if _blames_its_hosts(job, alert) else ():
                records[host].alerts[alert.kind] += 1
                records[host].attempts.add((job.name, alert.attempt))
    return dict(sorted(records.items(), key=lambda item: (-len(item[1].attempts), item[0])))


def hosts_as_json(records: dict[str, HostRecord]) -> list[dict[str, Any]]:
    return [
        {"host": host, "alerts": dict(it.alerts), "jobs": it.jobs, "attempts": len(it.attempts)}
        for host, it in records.items()
    ]


def format_hosts(records: dict[str, HostRecord]) -> Iterator[str]:
    if not records:
        yield "No alert has blamed a host."
        return
    width = max(4, *(len(printable(host)) for host in records))
    yield f"{'Host':<{width}}  Jobs  Attempts  Alerts"
    for host, record in records.items():
        kinds = ", ".join(f"{kind} x{count}" for kind, count in record.alerts.most_common())
        yield f"{printable(host):<{width}}  {record.jobs:<4}  {len(record.attempts):<8}  {kinds}"
    repeated = sorted(
        {_node_name(host) for host, it in records.items() if len(it.attempts) >= _ATTEMPTS_TO_EXCLUDE}
    )
    if repeated:
        yield from ("", "To avoid the hosts that were blamed more than once, give sbatch:")
        yield printable(shlex.quote(f"--exclude={','.join(repeated)}"))


def _blames_its_hosts(job: Job, alert: AlertNote) -> bool:
    """Return False if the alert is about the whole job, as when every rank has the same error."""
    attempts = job.run.overview.attempts
    sizes = (
        it.world_size
        for numbers, it in zip(numbers_of(attempts), attempts, strict=True)
        if alert.attempt in numbers
    )
    return alert.kind in _KINDS and not alert.is_shared and len(alert.ranks) < (next(sizes, None) or 1)


def _node_name(host: str) -> str:
    """Return a host's name as SLURM has it, which is without the domain."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.partition(".")[0]

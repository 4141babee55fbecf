"""`fake_job`, which imitates a scheduler's environment on a laptop, for tests."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vissl_tb.cluster.environment import changed_environment
from vissl_tb.cluster.jobs import EXPLICIT_ID
from vissl_tb.cluster.ranks import INNER_RANK_VARIABLES
from vissl_tb.cluster.schedulers import JOB_VARIABLES, SCHEDULERS, Job
from vissl_tb.common.text import nearest

__all__ = ["fake_job"]


@contextmanager
def fake_job(
    scheduler: str = "slurm",
    job_id: str | int = "1234",
    rank: int = 0,
    world_size: int = 1,
    restart_count: int = 0,
) -> Iterator[Job]:
    """Set the variables of one process in a one-node job for the length of a `with` block.

    The variables of any real job are hidden meanwhile.

    Args:
        scheduler: The name of a built-in scheduler, such as `slurm` or `pbs`.
        job_id: The job's id.
        rank: This process's rank.
        world_size: The number of ranks.
        restart_count: How often the job has been requeued.

    Yields:
        The job, as `detect_job` now finds it.

    Raises:
        ValueError: If the scheduler is unknown, or the rank is not below the world size.
    """
    rows = {row.name: row for row in SCHEDULERS}
    if scheduler not in rows:
        raise ValueError(f"there is no scheduler {scheduler!r}; did you mean {nearest(scheduler, rows)}?")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size} ranks")
    row = rows[scheduler]
    real = [name for name in os.environ if name.startswith(("SLURM_", "SUBMITIT_")) and name != "SLURM_CONF"]
    changes: dict[str, str | None] = dict.fromkeys(
        [*real, *JOB_VARIABLES, *INNER_RANK_VARIABLES, EXPLICIT_ID]
    )
    changes.update(dict.fromkeys(row.ids, str(job_id)))
    for name, template in row.sets.items():
        changes[name] = template.format(rank=rank, size=world_size, id=str(job_id).lstrip("/"))
    if row.attempts and restart_count + row.first_attempt:
        changes[row.attempts] = str(restart_count + row.first_attempt)
    if row.restarted and restart_count:
        changes[row.restarted] = "Y" if scheduler == "lsf" else "1"
    with tempfile.TemporaryDirectory() as scratch:
        if scheduler == "htcondor":
            job_ad = Path(scratch, ".job.ad")
            job_ad.write_text(f'GlobalJobId = "{job_id}"\nNumJobStarts = {restart_count}\n', encoding="utf-8")
            changes[row.ids[0]] = str(job_ad)
        with changed_environment(changes):
            yield row(os.environ) or Job("local", "local")

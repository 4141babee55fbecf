"""The command `vissl-tb env`, which shows the job id, rank and log folder that a process would get."""

import os

import click

from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.cluster.ranks import explain_ranks
from vissl_tb.config import load_config
from vissl_tb.config.checking import options_of


@click.command()
@click.argument("config", required=False)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def env(config: str | None, overrides: tuple[str, ...]) -> None:
    """Show the job id, rank and log directory that this process would get, and why."""
    options = options_of({} if config is None else load_config(config, overrides))
    job, job_reason = explain_job(os.environ, options.job_id, options.job_resolver)
    ranks, rank_reason = explain_ranks(os.environ)
    root = "CHECKPOINT.DIR" if options.log_root is None else "LOG_DIR, CHECKPOINT.DIR"
    role = "writes the log" if ranks.rank == 0 or options.standalone else "writes nothing"
    if config is not None and not options.enabled:
        role = "writes nothing, as USE_TENSORBOARD is false"
    lines = [
        f"Job id:        {job.id} ({job.scheduler}, restart count {job.restart_count})",
        f"  decided by:  {job_reason}",
        f"Rank:          {ranks.rank} of {ranks.world_size} (local rank {ranks.local_rank}, node "
        f"{ranks.node_rank}); {role}",
        f"  decided by:  {rank_reason}",
        f"Log directory: {log_directory(options, job.id)}",
        f"  decided by:  {root if config else 'the current folder (no config was given)'} and the job id",
    ]
    click.echo("\n".join(lines))

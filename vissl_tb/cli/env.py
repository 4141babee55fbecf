"""The command `vissl-tb env`, which shows the job id, rank and log folder that a process would get."""

import os

import click

from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.cluster.ranks import explain_ranks
from vissl_tb.common.reporting import InputError
from vissl_tb.config import load_config
from vissl_tb.config.schema import options_of


@click.command()
@click.argument("config", required=False)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--gpu", is_flag=True, help="Check our GPU code on this machine instead. Exits with 1 if it fails."
)
def env(config: str | None, overrides: tuple[str, ...], gpu: bool) -> None:
    """Show the job id, rank and log directory that this process would get, and why.

    \b
    Examples:
      srun vissl-tb env train.yaml
      srun --gpus=1 vissl-tb env --gpu
    """
    if gpu:
        _check_gpu()
        return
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


def _check_gpu() -> None:
    import torch  # only here, since a login node should not have to import it

    from vissl_tb.device.self_check import check_gpu

    if not torch.cuda.is_available():
        raise InputError(f"torch {torch.__version__} sees no GPU here; run this on a GPU node, as with srun")
    device = torch.device("cuda", torch.cuda.current_device())
    click.echo(f"{torch.cuda.get_device_name(device)}, with torch {torch.__version__}")
    results = []
    for result in check_gpu(device):
        results.append(result)
        click.echo(f"{result.name:<11} {'passed' if result.passed else 'FAILED'}: {result.details}")
    if not all(result.passed for result in results):
        raise click.ClickException("set VISSL_TB_PLAIN_CUDA=1 to train without the fast paths that failed")

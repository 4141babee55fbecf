"""TensorBoard logging for PyTorch jobs that get preempted.

The names below and those in `vissl_tb.testing` and `vissl_tb.integrations` are the public API.
They load on first use, so that a login node never has to import torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vissl_tb.analysis.curves import read_dataframe as read_dataframe
    from vissl_tb.analysis.curves import read_scalars as read_scalars
    from vissl_tb.api.drop_in import SummaryWriter as SummaryWriter
    from vissl_tb.api.hook import TensorboardHook as TensorboardHook
    from vissl_tb.api.hook import open_writer as open_writer
    from vissl_tb.cluster.guard import PreemptionGuard as PreemptionGuard
    from vissl_tb.cluster.jobs import detect_job as detect_job
    from vissl_tb.cluster.jobs import register_job_resolver as register_job_resolver
    from vissl_tb.cluster.ranks import Ranks as Ranks
    from vissl_tb.cluster.ranks import detect_ranks as detect_ranks
    from vissl_tb.cluster.schedulers import Job as Job
    from vissl_tb.config import ConfigError as ConfigError
    from vissl_tb.config import load_config as load_config
    from vissl_tb.launching.submit import launch as launch
    from vissl_tb.training.checkpoint import AtomicCheckpointer as AtomicCheckpointer
    from vissl_tb.training.gather import gather_and_merge as gather_and_merge
    from vissl_tb.training.sample_table import SampleTable as SampleTable
    from vissl_tb.training.sampler import ShardedSampler as ShardedSampler

_HOMES = {
    "AtomicCheckpointer": "training.checkpoint",
    "ConfigError": "config",
    "Job": "cluster.schedulers",
    "PreemptionGuard": "cluster.guard",
    "Ranks": "cluster.ranks",
    "SampleTable": "training.sample_table",
    "ShardedSampler": "training.sampler",
    "SummaryWriter": "api.drop_in",
    "TensorboardHook": "api.hook",
    "detect_job": "cluster.jobs",
    "detect_ranks": "cluster.ranks",
    "gather_and_merge": "training.gather",
    "launch": "launching.submit",
    "load_config": "config",
    "open_writer": "api.hook",
    "read_dataframe": "analysis.curves",
    "read_scalars": "analysis.curves",
    "register_job_resolver": "cluster.jobs",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in ("testing", "integrations"):
            return _import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "integrations", "testing"]

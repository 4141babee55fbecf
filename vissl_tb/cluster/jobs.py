"""Finds the job's id by asking resolvers in turn: the user's own, installed ones, and then ours."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from signal import Signals
from typing import Any, overload

from fvcore.common.registry import Registry

from vissl_tb.cluster.environment import Env, WatchedEnv
from vissl_tb.cluster.schedulers import (
    LOCAL_EXECUTOR,
    SCHEDULERS,
    Job,
    Preemption,
    Scheduler,
    under_local_executor,
)
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.text import nearest

EXPLICIT_ID = "VISSL_TB_JOB_ID"
ENTRY_POINT_GROUP = "vissl_tb.job_resolvers"

Resolver = Callable[[Env], Job | None]

_registered = Registry("job resolvers")
_preemptions: dict[Resolver, Preemption] = {}


@overload
def register_job_resolver(resolver: Resolver) -> Resolver: ...
@overload
def register_job_resolver(
    *,
    final_signals: Iterable[int] = (),
    warning_signals: Iterable[int] = (),
    requeue: Callable[[], object] | int | None = None,
) -> Callable[[Resolver], Resolver]: ...
def register_job_resolver(resolver: Resolver | None = None, **preemption: Any) -> Any:
    """Register a function that finds the job id under another scheduler. Use this as a decorator.

    Args:
        resolver: Takes the environment as a mapping, and returns a `Job`, or None if this is not its
            scheduler. Its name is the function's.
        final_signals: Signals beside SIGTERM that end a job for good. `PreemptionGuard` catches them.
        warning_signals: Signals beside SIGUSR1 and SIGUSR2 after which the job should requeue itself.
        requeue: How to requeue: a function that rank 0 calls, or a code to exit with.

    Returns:
        The resolver, or without one a decorator.

    Raises:
        ValueError: If a resolver of this name is registered already.
    """
    if resolver is None:
        return partial(register_job_resolver, **preemption)
    if resolver.__name__ in _registered:
        raise InputError(f"a job resolver named {resolver.__name__!r} is already registered")
    if preemption:
        signals = {
            name: tuple(map(Signals, preemption[name])) for name in preemption if name.endswith("signals")
        }
        _preemptions[resolver] = Preemption(**{**preemption, **signals})
    _registered.register(resolver)
    return resolver


def detect_preemption() -> Preemption:
    """Return how the job's scheduler preempts. This does not depend on which id names the log."""
    if under_local_executor():
        return LOCAL_EXECUTOR
    for name, resolver in _resolvers().items():
        with suppress(InputError):  # the hook reports it
            if _ask(name, resolver, os.environ) is not None:
                loaded = resolver.load() if isinstance(resolver, EntryPoint) else resolver
                found = loaded.preemption if isinstance(loaded, Scheduler) else _preemptions.get(loaded)
                if found is not None and found != Preemption():
                    return found
    return Preemption()


def detect_job(env: Env | None = None) -> Job:
    """Find the job that this process belongs to.

    Args:
        env: The variables to look at. The default is `os.environ`.

    Returns:
        The job. With no scheduler, its id is `local`.

    Raises:
        ValueError: If a scheduler's variable is malformed, or a resolver fails.
    """
    return explain_job(os.environ if env is None else env)[0]


def scheduler_job() -> Job:
    """Return the job as a built-in scheduler knows it, even if another id names the log."""
    return next(filter(None, (row(os.environ) for row in SCHEDULERS)), Job("local", "local"))


def explain_job(env: Env, job_id: str | None = None, resolver: str | None = None) -> tuple[Job, str]:
    """Return the job and what decided it. A fixed `job_id` wins, and `resolver` names the only one to ask."""
    if job_id is not None:
        return Job(job_id, "explicit"), "JOB_ID in the config"
    if explicit := env.get(EXPLICIT_ID, "").strip():
        return Job(explicit, "explicit"), f"{EXPLICIT_ID}={explicit}"
    resolvers = _resolvers()
    if resolver is not None and resolver not in resolvers:
        raise InputError(
            f"there is no job resolver {resolver!r}; did you mean {nearest(resolver, resolvers)}?"
        )
    for name in resolvers if resolver is None else [resolver]:
        watched = WatchedEnv(env)
        if (job := _ask(name, resolvers[name], watched)) is not None:
            return job, " ".join(f"{key}={value}" for key, value in watched.found.items()) or name
    if resolver is not None:
        logger.warning("vissl_tb: the job resolver %r found no job, so the id is 'local'", resolver)
    return Job("local", "local"), "no scheduler's variables are set"


@cache
def _installed() -> list[EntryPoint]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name)


def _resolvers() -> dict[str, Resolver | EntryPoint]:
    """Return all resolvers by name, in the order in which they are asked."""
    resolvers: dict[str, Resolver | EntryPoint] = dict(iter(_registered))
    others: list[Scheduler | EntryPoint] = [*_installed(), *SCHEDULERS]
    for other in others:
        # A user's `slurm` that finds nothing must still fall through to ours.
        resolvers[f"vissl_tb.{other.name}" if other.name in resolvers else other.name] = other
    return resolvers


def _ask(name: str, resolver: Resolver | EntryPoint, env: Env) -> Job | None:
    if isinstance(resolver, Scheduler):
        return resolver(env)
    try:
        job = (resolver.load() if isinstance(resolver, EntryPoint) else resolver)(env)
    except Exception as error:
        raise InputError(f"the job resolver {name!r} failed: {error!r}") from error
    if job is not None and not (isinstance(job, Job) and isinstance(job.id, str) and job.id):
        raise InputError(f"the job resolver {name!r} must return None or a Job with a text id, not {job!r}")
    return job


def restart_of_this_job() -> str:
    """Return how often the scheduler and the launcher have restarted the job, as in "2.0"."""
    return f"{scheduler_job().restart_count}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

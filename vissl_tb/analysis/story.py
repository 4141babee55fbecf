"""Tells what has happened to a job and what to do next, in one sentence or in full for `vissl-tb why`.

Everything that comes from a log is escaped, so it cannot act on the terminal.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vissl_tb.analysis.jobs import Job, first_exit_in
from vissl_tb.analysis.runs import Hparams, parse_hparams
from vissl_tb.cluster.slurm import FORGOTTEN
from vissl_tb.common.file_names import SNAPSHOT_DIFF_NAME
from vissl_tb.common.reporting import InputError
from vissl_tb.common.secrets import masked
from vissl_tb.common.text import duration, name_span, printable, utc
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempts import AttemptInfo, TimeAccount, numbers_of

_VERBS = {
    "finished": "has finished",
    "failed": "has failed",
    "diverged": "has diverged",
    "exited": "has exited with a code that is not known",
    "blocked": "is held, or can never start",
    "killed": "was killed",
    "signalled": "was signalled, and has stopped",
    "stopped": "was stopped",
    "unknown": "is in an unknown state",
}
_BY_STATE = {
    "running": "Nothing. It is running.",
    "queued": "Nothing. It has not started yet, or will start again by itself.",
    "finished": "Nothing. It has finished.",
    "stopped": "If it should go on, submit it again.",
    "signalled": "Submit it again. It resumes from its last checkpoint.",
    "exited": "Check its exit code and its stderr.",
    "blocked": "Release it with `scontrol release`, or cancel it and mend what it waits for.",
    "stalled": "Look at the stack of the rank that the alert names. If it does not go on, requeue the job.",
    "diverged": "Go back to a checkpoint from before the first NaN, with a lower rate or with clipping.",
    "failed": "Fix the error, and submit the job again.",
    "killed": "Look at the end of its stderr for the cause, such as a lack of memory. Then submit it again.",
    "unknown": "For a verdict, start the script with `vissl-tb run`.",
}
_BY_SLURM_STATE = {
    "OUT_OF_MEMORY": "Ask for more memory, or use fewer loader workers. Then submit it again.",
    "TIMEOUT": "Submit it again with a longer time limit, or let a PreemptionGuard requeue it in time.",
    "NODE_FAIL": "Submit it again. `vissl-tb runs --hosts` shows whether that node keeps failing.",
    "PREEMPTED": "Submit it again, and with --requeue, so that it comes back by itself.",
}
_NO_PROGRESS = (
    "Cancel it, as it keeps starting from the same step. Fix the error if there is one. Otherwise save "
    "sooner and more often, and check that the script loads what it saves."
)
_CUT_SHORT = ("killed", "failed", "signalled", "exited")
_TWIN_ALERTS = {"failed": "failure", "stalled": "stall", "diverged": "non_finite"}
_SCHEDULERS_LINE = re.compile(
    r"(srun|slurmstepd)\b|submitit (INFO|WARNING)|vissl_tb: logging to|\[.*error: \*\*\*"
)
_ERROR_LINE = re.compile(r"(\[rank\d+\]: )?[\w.]*(Error|Exception)\b")
TIME_TITLES = {
    "useful": "Useful steps",
    "redone": "Redone steps",
    "startup": "Start-up",
    "checkpoint": "Checkpoints",
    "stalled": "Stalls",
}
_ENDINGS = {
    "closed": "closed",
    "exited": "exited without closing its log",
    "signalled": "stopped at a signal",
    "killed": "was killed",
    "running": "is running",
    "unknown": "was another writer's, which does not say how it ended",
}


class Cause(NamedTuple):
    """Why a job is in its state, and the alert that says so, if there is one."""

    text: str
    alert: AlertNote | None


def headline_of(job: Job) -> str:
    """Complete the words "The job", as with "has failed, at step 41/150"."""
    verb = _VERBS.get(job.state, f"is {job.state}")
    if job.main.submission is not None:
        return f"{verb} before it opened its log" if job.state in ("failed", "stopped") else verb
    return verb if job.run.progress.startswith("-") else f"{verb}, at step {job.run.progress}"


def cause_of(job: Job, *, reads_stderr: bool = True) -> Cause:
    """Return what is known of why the job is in its state. The text may be empty."""
    state, attempt, parts, alert = job.state, job.attempt, [], None
    if attempt is not None and state in _TWIN_ALERTS:
        alerts = job.run.alerts_of(attempt, _TWIN_ALERTS[state])
        if state == "failed" and not alerts:  # a hang that ran into a timeout has only this
            alerts = job.run.alerts_of(attempt, "stall")
        alert = alerts[-1] if alerts else None
    # Only a hook asks the ranks whose fault it was. Any other writer may just have lost its peer.
    is_blamed = alert is not None and attempt is not None and not attempt.is_plain
    culprit = _culprit_of(job) if reads_stderr and state in _CUT_SHORT and not is_blamed else ""
    alert = None if culprit else alert
    if job.diverged_tags and state in ("diverged", "failed") and (alert is None or state == "failed"):
        parts.append(f"{job.diverged_tags[0]!r} is not finite")
    if alert is not None:
        parts.append(alert.message)
    elif culprit:
        parts += [culprit, *_error_in(job.stderr_tail)]
    elif state == "stalled" and attempt is not None and attempt.is_plain:
        parts.append("it has logged nothing for a long time")
    elif state == "unknown" and job.needs_attention:
        parts.append("SLURM does not answer")
    elif state == "failed":
        cause = attempt and (attempt.cause or attempt.exit_cause)
        parts += [f"it ended with {cause}"] if cause else []
        parts += _error_in(job.stderr_tail) if reads_stderr else []
    for record in job.slurm[-1:]:
        if (record.has_ended and record.state != FORGOTTEN) or state == "blocked":
            parts.append(f"SLURM says that {record.describe(job.slurm_step)}")
    return Cause("; ".join(parts), alert)


def next_step(job: Job) -> str:
    """Return what its owner should do about a job. It fits the first cause."""
    if job.resumed_by is not None:
        return f"Nothing. The job {job.resumed_by.name} has gone on from it."
    if any(record.was_cancelled_by_owner for record in job.slurm[-1:]):
        return "Nothing. Its owner has cancelled it."
    if job.no_progress is not None:
        return _NO_PROGRESS
    if job.diverged_tags and job.state == "failed":
        return _BY_STATE["diverged"]
    if job.outlasts_time_limit:
        return "It will not finish before its time limit. Make sure that it saves, and is requeued."
    slurms = [record.state_for(job.slurm_step) for record in job.slurm[-1:]]
    if job.state in _CUT_SHORT and slurms and slurms[0] in _BY_SLURM_STATE:
        return _BY_SLURM_STATE[slurms[0]]
    return (
        "Ask `squeue` yourself." if job.state == "unknown" and job.needs_attention else _BY_STATE[job.state]
    )


def _culprit_of(job: Job) -> str:
    """Say which rank's exit has ended the job, if that is not the rank which logs."""
    first = first_exit_in(job.stderr_tail)
    if first is None or int(first["rank"]) == (job.attempt.rank if job.attempt else 0):
        return ""
    return f"rank {first['rank']} on {first['host']} ended first ({first['ending']})"


def _error_in(stderr: list[str]) -> list[str]:
    """Return the line that names the error, passing over what the scheduler has printed after it."""
    own = [line for line in stderr if not _SCHEDULERS_LINE.match(line)]
    return list(filter(_ERROR_LINE.match, own))[-1:] or own[-1:]


class AttemptStory(NamedTuple):
    """One attempt in words. `facts` has only those that are new since the attempt before."""

    summary: str
    facts: list[tuple[str, str]]
    alerts: list[AlertNote]


def format_story(job: Job) -> Iterator[str]:
    """Yield the lines of `vissl-tb why`: the state, each attempt, where the time went, and what to do."""
    return map(printable, _story(job))


def attempt_stories(job: Job) -> Iterator[AttemptStory]:
    attempts, known = job.run.overview.attempts, dict[str, str]()
    rows = zip(
        numbers_of(attempts), attempts, job.endings(job.run), job.run.time_account.steps_lost, strict=True
    )
    for numbers, attempt, ending, lost in rows:
        title = "Attempt" if len(numbers) == 1 else "Attempts"
        summary = f"{title} {name_span(numbers)} {_describe_attempt(attempt, ending, lost)}"
        if (record := job.slurm_record_of(attempt)) is not None and record.state != FORGOTTEN:
            summary += f" SLURM says that {record.describe(attempt.slurm_step)}."
        new = {name: text for name, text in _facts_of(attempt).items() if text and text != known.get(name)}
        facts = [(f"{name} changed to" if name in known else name, text) for name, text in new.items()]
        known.update(new)
        if changes := _changed_hparams(job, attempt):
            facts.append((f"Hyperparameters changed at step {attempt.began_at_step or 0}", changes))
        yield AttemptStory(
            summary, facts, [alert for alert in job.run.overview.alerts if alert.attempt in numbers]
        )


def format_time_account(history: TimeAccount) -> Iterator[str]:
    """Yield the lines that say where a job's time went."""
    seconds = history.seconds
    if history.goodput is None or not seconds.allocated:
        yield "The log does not tell where the time went."
        return
    yield "Where the time went:"
    for name, title in TIME_TITLES.items():
        part = getattr(seconds, name)
        yield f"  {title:<17}{duration(part):>8}{part / seconds.allocated:>6.0%}"
    yield f"  {'Between attempts':<17}{duration(seconds.queued):>8}"
    if history.gpu_hours is not None:
        yield f"  {'GPU-hours':<17}{history.gpu_hours:>8.1f}"
    if history.section_sec:
        yield "Of the time in steps, on rank 0:"
    for name, part, fraction in section_shares(history):
        yield f"  {name:<17}{duration(part):>8}{fraction:>6.0%}"


def section_shares(history: TimeAccount) -> list[tuple[str, float, float]]:
    """Return each section with its seconds and its fraction of the steps' time, and then the rest."""
    sections = sorted(history.section_sec.items(), key=lambda item: -item[1])
    in_steps = max([history.seconds.useful + history.seconds.redone, *history.section_sec.values()])
    rest = in_steps - sum(history.section_sec.values())  # below 0 if sections are nested
    sections += [("(no section)", rest)] if sections and rest > 0 else []
    return [(name, part, part / in_steps) for name, part in sections if in_steps]


def _story(job: Job) -> Iterator[str]:
    yield f"Job {job.name} {headline_of(job)}."
    if job.run.is_unordered:
        yield "Its steps come in any order (ORDERED is false), and such a log records no attempts."
        return
    cause = cause_of(job)
    if cause.text and cause.alert is None:
        yield f"Cause: {cause.text}."
    if job.no_progress is not None:
        yield f"Alert (no_progress): {job.no_progress.message}"
    if job.main.parent is not None:
        yield f"It is a branch of {job.main.parent[0]}, from step {job.main.parent[1]}."
    if job.run is not job.main:
        yield f"Its latest training is in {job.run.name}."
    if job.main.launch is not None and job.main.launch.snapshot:
        yield f"Its code is in {job.main.launch.snapshot}."
    for story in attempt_stories(job):
        yield from ("", story.summary)
        yield from (f"  {name}: {text}" for name, text in story.facts)
        for alert in story.alerts:
            yield f"  Alert ({alert.kind}): {alert.message}"
            yield from textwrap.indent(alert.details, "    ").split("\n") if alert.details else ()
    if (later := job.resumed_by) and (changes := _changes(job.main.hparams, later.main.hparams)):
        steps = [it.began_at_step for it in later.main.overview.attempts if it.last_step is not None]
        when = f"at step {steps[0]}" if steps else "with no effect, as it ran no step"
        yield from ("", f"Hyperparameters changed in the job {later.name}, {when}: {changes}")
    if job.main.submission is not None:
        yield from (
            "",
            f"It was submitted at {utc(job.main.submission.submitted_at)}, as job "
            f"{job.main.submission.job_id}.",
        )
        yield from (
            f"  Command: {masked(job.main.submission.command)}",
            f"  Stderr: {job.main.submission.stderr}",
        )
    if job.state in ("failed", "killed", "exited") and cause.alert is None and (tail := job.stderr_tail):
        yield from ("", "The end of its stderr:", *(f"  {line}" for line in tail))
    if job.run.overview.attempts:
        yield ""
        yield from format_time_account(job.run.time_account)
    yield from ("", f"What to do next: {next_step(job)}")


def _changed_hparams(job: Job, attempt: AttemptInfo) -> str:
    if not attempt.replaced_hparams:
        return ""
    later = (it.replaced_hparams for it in job.run.overview.attempts if it.started > attempt.started)
    old = parse_hparams(attempt.replaced_hparams)
    new = parse_hparams(next(filter(None, later), job.run.overview.hparams_json))
    return _changes(old, new)


def _changes(old: Hparams, new: Hparams) -> str:
    return ", ".join(f"{key} from {old[key]} to {it}" for key, it in new.items() if old.get(key, it) != it)


def _facts_of(attempt: AttemptInfo) -> dict[str, str]:
    provenance = attempt.provenance
    commit = provenance.commit + (", with uncommitted changes" if provenance.has_changes else "")
    if commit and provenance.edited_at_startup:
        commit += f", or an earlier one, as {provenance.edited_at_startup} changed during start-up"
    return {
        "Commit": commit,
        "Command": masked(provenance.command),
        "Stderr": provenance.stderr,
        "Ranks": str(attempt.world_size or ""),
    }


def _describe_attempt(attempt: AttemptInfo, ending: str, lost: int) -> str:
    steps = (
        "no step" if attempt.last_step is None else f"steps {attempt.began_at_step} to {attempt.last_step}"
    )
    ended = _ENDINGS.get(ending, ending)
    if attempt.cause:
        ended = f"ended with {attempt.cause}" if ending == "closed" else f"stopped at {attempt.cause}"
    began = " on ".join(filter(None, [utc(attempt.started), attempt.host]))
    if attempt.exit_cause and not attempt.cause:
        ended += f". Then its process ended with {attempt.exit_cause}"
    redone = f" {lost} of them were redone or abandoned." if lost else ""
    return f"({began}) ran {steps}, and {ended}.{redone}"


def config_of(job: Job) -> str:
    """Return the config that `launch` has resolved for a job, as YAML."""
    if job.main.launch is None or not job.main.launch.config:
        raise InputError(f"the config of {job.name} is not on record; only `launch` records one")
    return job.main.launch.config


def diff_of(job: Job) -> str:
    """Return the patch that turns a job's commit into its snapshot."""
    launch = job.main.launch
    if launch is None or not launch.snapshot:
        raise InputError(f"{job.name} has no snapshot; `launch` makes one unless SLURM.SNAPSHOT is false")
    if not launch.commit:
        raise InputError(
            f"the code of {job.name} was in no git repository; all of it is in {launch.snapshot}"
        )
    path = Path(launch.snapshot, SNAPSHOT_DIFF_NAME)
    if path.is_symlink():  # whoever can write the log has chosen the path
        raise InputError(f"{path} is a link, which `launch` has not made")
    return f"Commit {launch.commit}\n{path.read_bytes().decode(errors='replace')}"


def packages_of(job: Job) -> str:
    """Return the versions that a job's last attempt ran on, and in comments what earlier ones had besides."""
    lists = [it.provenance.packages.split() for it in job.run.overview.attempts if it.provenance.packages]
    if not lists:
        raise InputError(f"{job.name} has not recorded its packages; a job does when it opens its log")
    earlier = dict.fromkeys(it for packages in lists for it in packages if it not in lists[-1])
    return "".join(
        f"{line}\n" for line in [*lists[-1], *(f"# an earlier attempt had {it}" for it in earlier)]
    )

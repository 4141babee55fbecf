"""Explains why a resumed run differs from an unbroken one."""

from pathlib import Path

from vissl_tb.analysis.comparison import Difference
from vissl_tb.common.file_names import ARCHIVE_PREFIX, ASIDE_PREFIX
from vissl_tb.log.layout import find_logs
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.tags import dense_tags


def resume_steps(folder: Path) -> list[int]:
    """Return the steps at which attempts resumed, leaving out those that started from the beginning."""
    steps: set[int] = set()
    for log in find_logs(folder):
        attempts = load_index(log).overview.attempts
        starts = [attempt.began_at_step for attempt in attempts]
        known = [start for start in starts if start is not None]
        steps.update(start for start in known if start > known[0])
    return sorted(steps)


def likely_cause(difference: Difference, unbroken: Path, resumed: Path) -> str:
    """Return the likely cause of a difference between the logs in two folders, and what to change."""
    log, tag = resumed / difference.run, difference.tag.removeprefix(f"{difference.run}: ")
    resumes = resume_steps(resumed)
    if not resumes and any(log.glob(f"{ARCHIVE_PREFIX}*")):
        return (
            "the script's step counter starts again in each attempt, which looks like a fresh start. Save "
            "the step in the checkpoint, and go on from it."
        )
    if any(tag in load_index(aside).overview.latest for aside in log.glob(f"{ASIDE_PREFIX}*")):
        return (
            f"the step of {tag!r} went far back after a resume, so its new points were set aside. Save that "
            "counter in the checkpoint, or log the tag at the training step."
        )
    if not (unbroken / difference.run).is_dir() or not log.is_dir():
        return (
            "this folder's name changes from run to run. Give it a fixed name, or use --ignore for its tags."
        )
    overview = load_index(unbroken / difference.run).overview
    is_dense = tag in dense_tags(overview.summaries)
    if difference.second is None:
        return _why_missing(is_hook="Job/restarts" in overview.latest)
    if difference.first is None and is_dense:
        return "a resumed attempt logs at other steps; restore the step counter from the checkpoint."
    if difference.first is None:
        return (
            "this tag's steps depend on state that was not restored, or it was logged just after a "
            "checkpoint, where it cannot be told from a point that counts. Restore the random state, and log "
            "the loss at every step."
        )
    is_on_clock = tag in overview.summaries and overview.summaries[tag].is_on_clock
    return _why_other_value(difference, resumes, is_on_main_axis=is_dense or is_on_clock)


def _why_missing(*, is_hook: bool) -> str:
    if is_hook:
        return (
            "the point was not on disk when a checkpoint was saved, or start_step is too high. Log before "
            "saving, and call the hook's state_dict() or flush() when saving."
        )
    return (
        "the script saves a step before it logs that step, as when it validates after saving. A kill in "
        "between loses the point for good, because the resumed run never logs it. Log first, and then save. "
        "Or else the script resumes one step too late."
    )


def _why_other_value(difference: Difference, resumes: list[int], *, is_on_main_axis: bool) -> str:
    earlier = [step for step in resumes if step <= difference.step]
    if is_on_main_axis and not earlier:
        return (
            "the job is not deterministic, as this is before any resume. Seed every generator, and use "
            "--ignore for timings or --rtol for rounding."
        )
    resume = f"the resume at step {earlier[-1]}" if earlier else "a resume"
    return (
        f"it follows {resume}, which points to optimizer, sampler or RNG state "
        "(or a scheduler's or a running mean's) that was not saved and restored. If the difference is "
        "only rounding, as with DDP on more than 2 ranks, use --rtol."
    )

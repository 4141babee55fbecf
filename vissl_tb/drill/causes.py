"""Explains why a resumed run differs from an unbroken one."""

from pathlib import Path

from vissl_tb.analysis.comparison import Difference
from vissl_tb.log.layout import find_logs
from vissl_tb.log.read.index import load_index


def resume_steps(folder: Path) -> list[int]:
    """Return the steps at which attempts resumed, leaving out those that started from the beginning."""
    steps: set[int] = set()
    for log in find_logs(folder):
        attempts = load_index(log).overview.attempts
        starts = [attempt.began_at_step for attempt in attempts]
        known = [start for start in starts if start is not None]
        steps.update(start for start in known if start > known[0])
    return sorted(steps)


def likely_cause(difference: Difference, resumes: list[int]) -> str:
    """Return the likely cause of a difference, and what to change in the script."""
    if difference.second is None:
        return (
            "the point was not on disk when a checkpoint was saved, or start_step is too high. Log before "
            "saving, and call the hook's state_dict() or flush() when saving."
        )
    if difference.first is None:
        return "a resumed attempt logs at other steps; restore the step counter from the checkpoint."
    earlier = [step for step in resumes if step <= difference.step]
    if not earlier:
        return (
            "the job is not deterministic, as this is before any resume. Seed every generator, and use "
            "--ignore for timings or --rtol for rounding."
        )
    return (
        f"it follows the resume at step {earlier[-1]}, which points to optimizer, sampler or RNG state "
        "(or a scheduler's or a running mean's) that was not saved and restored. If the difference is "
        "only rounding, as with DDP on more than 2 ranks, use --rtol."
    )

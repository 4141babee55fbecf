"""Makes a clean copy of any writer's logs, with no superseded point, for `vissl-tb compact`."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from vissl_tb.analysis.export import Selection
from vissl_tb.analysis.runs import matches, warn_of_damage
from vissl_tb.common.file_names import (
    COPIED_EVENT_FILE,
    LAUNCHED_NAME,
    PROJECTOR_CONFIG_NAME,
    UNFINISHED_COPY_NAME,
)
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.log.layout import find_logs, write_submission
from vissl_tb.log.read.current_events import CurrentEvents
from vissl_tb.log.write.appender import publish
from vissl_tb.log.write.projector import copy_embeddings, has_embeddings_in_a_checkpoint


@dataclass(frozen=True)
class Thinning:
    """Which points to leave out of the copy: tags that match `drop`, and all but one in `every` points."""

    drop: Sequence[str] = ()
    every: int = 1

    def filter(self) -> Callable[[str, int], bool] | None:
        """Return a function that says whether to keep a tag's next point, or None to keep all."""
        if not self.drop and self.every == 1:
            return None
        counts, is_dropped = Counter[str](), cache(lambda tag: matches(tag, self.drop))

        def wanted(tag: str, step: int) -> bool:
            counts[tag] += 1
            return (counts[tag] - 1) % self.every == 0 and not is_dropped(tag)

        return wanted


def compact(selection: Selection, target: Path, thinning: Thinning, on_bytes: Callable[[int], None]) -> int:
    """Copy the selected runs to `target`, and return how many were written."""
    if target.resolve().is_relative_to(selection.folder.resolve()):
        raise InputError(f"{target} is inside {selection.folder}, which is never changed")
    marker, command = target / UNFINISHED_COPY_NAME, _describe(selection, thinning)
    is_rerun = marker.is_file() and marker.read_bytes() == command
    if not is_rerun and (present := find_logs(target)):
        raise InputError(f"{present[0]} has event files already; choose a new folder")
    attempts = written = 0
    for name, segments in selection.runs().items():
        wanted = thinning.filter()
        parts = [
            CurrentEvents(
                [run.log],
                redone,
                selection.attempt,
                None,
                wanted,
                on_bytes,
                warn_of_damage,
                keeps_attempts=True,
            )
            for run, redone in segments
        ]
        attempts = max(attempts, parts[0].attempts)
        if (selection.attempt or 0) > parts[0].attempts:
            continue
        if not written:
            target.mkdir(parents=True, exist_ok=True)
            marker.write_bytes(command)
        try:
            publish(target / name / COPIED_EVENT_FILE, chain.from_iterable(parts))
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot sort in the temporary folder: {error}") from None
        copy_embeddings(segments[-1].run.log, target / name)
        if (launch := segments[-1].run.launch) is not None:
            write_submission(target / name, launch, LAUNCHED_NAME)
        written += 1
    marker.unlink(missing_ok=True)
    for config in selection.folder.rglob(PROJECTOR_CONFIG_NAME):
        if has_embeddings_in_a_checkpoint(config.parent):
            message = "vissl_tb: the embeddings of %s are in a TensorFlow checkpoint. Copy that by hand."
            logger.warning(message, config.parent)
    selection.check_attempt(attempts)
    return written


def _describe(selection: Selection, thinning: Thinning) -> bytes:
    """Return the text of the marker. Only the same command may finish the copy, or it would be a mixture."""
    source = (str(selection.folder.resolve()), selection.attempt, selection.stitch, thinning)
    return f"This copy is not whole. Run the same `vissl-tb compact` again.\n{source!a}\n".encode()

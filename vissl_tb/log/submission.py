"""The file that `launch` leaves in a job's log folder, so that the job exists before it has started."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vissl_tb.common.file_names import SUBMITTED_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.typed_json import from_json, to_json


@dataclass
class Submission:
    """A job that was submitted, and has not yet opened its log."""

    scheduler: str = ""  # empty for a job on the submitting machine
    job_id: str = ""
    submitted_at: float = 0.0
    host: str = ""
    command: str = ""
    stderr: str = ""
    result: str = ""  # the file in which submitit stores rank 0's outcome
    cluster: str = ""
    user_id: int | None = None
    array_task: str = ""


def write_submission(log: Path, submission: Submission) -> None:
    log.mkdir(parents=True, exist_ok=True)
    with replacing(log / SUBMITTED_NAME, durable=False) as file:
        file.write(json.dumps(to_json(submission)).encode())


def read_submission(log: Path) -> Submission | None:
    with suppress(OSError, RecursionError, ValueError):
        return from_json(json.loads((log / SUBMITTED_NAME).read_bytes()), Submission)
    return None


def remove_submission(log: Path, *, is_in_use: bool) -> None:
    """Remove the file, and its folder too if the job logs elsewhere, as with `FOLLOW_CHECKPOINT`."""
    with suppress(OSError):
        (log / SUBMITTED_NAME).unlink()
        if not is_in_use:
            log.rmdir()

"""The record that `launch` leaves in a job's log folder, so that the job exists before it has started."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.common.file_names import LAUNCHED_NAME, SUBMITTED_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.typed_json import from_json, to_json


@dataclass
class Submission:
    """What `launch` knows of a job. Secrets are masked in all of it."""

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
    config: str = ""  # as YAML, with the overrides applied
    identity: str = ""  # a hash of the config and the command, which a job shares with its twin
    overrides: dict[str, str] = field(default_factory=dict)  # those that are hyperparameters
    snapshot: str = ""  # its folder
    commit: str = ""  # of the snapshot
    follows: str = ""  # the folder name of the job that this one was submitted to go on from


def write_submission(log: Path, submission: Submission, name: str = SUBMITTED_NAME) -> None:
    log.mkdir(parents=True, exist_ok=True)
    with replacing(log / name, durable=False) as file:
        file.write(json.dumps(to_json(submission)).encode())


def read_submission(log: Path, name: str = SUBMITTED_NAME) -> Submission | None:
    with suppress(OSError, RecursionError, ValueError):
        return from_json(json.loads((log / name).read_bytes()), Submission)
    return None


def mark_as_launched(submitted_in: Path, log: Path) -> None:
    """Move a job's record into the log that it has opened, unless that is not the one that `launch` meant.

    The two folders differ in the job id for an array's task, and with `FOLLOW_CHECKPOINT`.
    """
    differing = sum(ours != theirs for ours, theirs in zip(submitted_in.parts, log.parts, strict=False))
    if differing <= 1 and len(submitted_in.parts) == len(log.parts):
        with suppress(OSError):
            (submitted_in / SUBMITTED_NAME).replace(log / LAUNCHED_NAME)
            os.removedirs(submitted_in)  # if it is empty now

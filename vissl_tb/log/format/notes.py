"""The notes that this library writes into a log, beside the points: when attempts start and stop, and more.

A note is a TensorBoard `SessionLog` whose message is JSON: `{"vissl_tb": <format version>, "event": <kind>,
...}`. The other keys are the fields of one of the classes below. TensorBoard ignores the message.
"""

import json
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vissl_tb.common.secrets import masked
from vissl_tb.common.typed_json import from_json, stored_as, to_json

FORMAT_VERSION = 4
WRITER_NAME = "vissl_tb"


@dataclass
class StartNote:
    """An attempt begins."""

    host: str = ""
    pid: int = 0
    # These two tell the writer's process from another one with the same `pid`.
    machine: str = ""
    process_started_at: float | None = stored_as("born", default=None)
    start_ticks: int | None = None  # see `ProcessStatus`
    csv: bool = False  # the CSV mirror is on
    is_sub_run: bool = False
    means_to_train: bool = False  # it names no start step, but will infer one, or has failed before it could
    # The attempt has had to write its records again, in a new file. It is not a new attempt.
    is_rewrite: bool = stored_as("again", default=False)
    readable_tag_count: int | None = stored_as("sound_tags", default=None)  # see `LogOverview`
    startup_began_at: float | None = stored_as("since", default=None)
    scheduler: str = ""
    job_id: str = ""
    restart: str = ""  # how often the scheduler and the launcher have restarted the job, as in "2.0"
    rank: int = 0
    world_size: int | None = None
    max_steps: int | None = None
    counts_from_one: bool = False  # then `max_steps` is one more than the number of steps
    parent: str = ""  # for a branch: the relative path of the log whose history it begins with
    named_step: int | None = None  # the `start_step` or `purge_step` that the program gave
    resumed_from: str = ""  # the id of the job that saved the loaded state
    # These tell the job from others with its id, and name it as SLURM's commands do.
    cluster: str = ""
    user_id: int | None = None
    array_task: str = ""  # as in "4100_3"
    slurm_step: str = ""
    gpu_count: int | None = None  # of the whole job
    is_plain: bool = False  # a plain writer, with no hook
    # With these, a note that is missing is evidence too.
    tells_exit: bool = False  # an `ExitNote` follows the `StopNote`, unless the process is killed
    tells_saves: bool = False  # each checkpoint leaves a `SavedNote`

    @property
    def process(self) -> "Process":
        return (self.host, self.pid, self.process_started_at)


Process = tuple[str, int, float | None]  # tells one process from all others


@dataclass
class StopNote:
    """An attempt closes its log. One that is killed leaves no such note."""

    ended: str = "closed"  # or "signalled"
    cause: str = ""  # the name of the signal or of the exception
    last_step: int | None = None  # the last one that was run, which may not have been logged
    at_exit: bool = False  # the program did not close it, but just ended, with a code that we could not see
    is_early_stop: bool = False  # the framework has ended the training before `max_steps`, on purpose


@dataclass
class ReopenNote:
    """The attempt goes on after its `StopNote`, because its process has made another writer."""


@dataclass
class ExitNote:
    """The process ends, some time after it has closed the log."""

    cause: str = ""  # the name of the signal or of the exception


@dataclass
class ClockNote:
    """The attempt has its first `on_step`. From here on, an event whose step is not the clock says so."""

    step: int = 0


@dataclass
class SavedNote:
    """The program saves a checkpoint, which covers all that it has logged so far."""

    # `LogOverview` fills these in.
    step: int | None = None  # the last one that was run
    wall_time: float = 0.0


@dataclass
class EmbeddingNote:
    """Gives an embedding a place among the points, so that a resume can tell whether it was abandoned."""

    tag: str = ""


@dataclass
class ThreadNote:
    """Names tags that come from another thread than the process's first points did.

    That thread may have checkpoints of its own, so the others' tags say nothing of what it has abandoned.
    """

    name: str = ""
    tags: list[str] = field(default_factory=list)


@dataclass
class ProvenanceNote:
    """What code an attempt runs, and where its errors go."""

    command: str = ""  # with secrets masked
    stderr: str = ""
    commit: str = ""
    has_changes: bool = False  # tracked files differ from the commit
    ends_at: float | None = None  # the job's time limit
    edited_at_startup: str = (
        ""  # a source file that changed after the process began, so the commit may be off
    )
    # These two are empty if they are as an earlier attempt has recorded them.
    packages: str = ""  # Python's version and the packages', as in "Python==3.12.1 torch==2.8.0"
    sources: dict[str, str] = field(default_factory=dict)  # a hash of each imported file, with no snapshot


@dataclass
class RewindNote:
    """Supersedes the earlier points of each tag in `by_tag`, from that tag's own step on."""

    by_tag: dict[str, int] = field(default_factory=dict)
    start_step: int | None = None  # if given, the attempt trains, from this step of the main axis
    archive: str = ""  # the `earlier-N` folder that holds what came before this note
    goes_on: bool = False  # with `archive`: the run goes on from its middle, and does not start over


@dataclass
class SumsNote:
    """The accumulator's state after a step, from which a resume at the next step goes on."""

    step: int = 0
    step_size: int = 1
    # For each metric since the last written step: the weighted sum, the weight, the minimum and the maximum.
    window: dict[str, list[float]] | None = None  # None if that is not known
    totals: dict[str, float] | None = None  # by tag


@dataclass
class TimeSpentNote:
    """What an attempt's points cannot tell about its time so far."""

    checkpoint_sec: float = 0.0
    stalled_sec: float = 0.0
    is_stalled: bool = False
    step_size: int = 1  # how far the step number moves in one step; it may count tokens
    uses_gpu: bool = False
    section_sec: dict[str, float] = field(default_factory=dict)  # rank 0's time in each `hook.section`


@dataclass
class AlertNote:
    """A health check has found trouble. `docs/health.md` lists the kinds."""

    kind: str = ""
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    message: str = ""
    details: str = ""  # stacks, or a traceback
    # `LogOverview` fills these in.
    attempt: int = 0
    wall_time: float = 0.0
    is_shared: bool = False  # most ranks raised an error of their own, so no host is at fault


def masked_alert(alert: AlertNote) -> AlertNote:
    return replace(alert, message=masked(alert.message), details=masked(alert.details))


@dataclass
class SharedFailureNote:
    """Says of the latest `failure` alert that most other ranks have raised too."""


@dataclass
class SubRunNote:
    """Names a folder inside the log that must be rewound along with it."""

    name: str = ""


@dataclass
class HparamsNote:
    """A run's hyperparameters. The decoder makes one of these from TensorBoard's own record of them.

    One is written only if it `replaces` those of a run that was started over, since TensorBoard cannot.
    """

    as_json: str = "{}"
    replaces: bool = False


@dataclass
class ArgsNote:
    """Hugging Face's training arguments. The decoder makes one of these from its text `args`."""

    as_json: str = "{}"


@dataclass
class HparamsCallNote:
    """Names a call of `add_hparams` that went into this run, so that a resume does not add it again."""

    name: str = ""


@dataclass
class CopiedHistoryNote:
    """Marks the start (`begins=True`) or the end of a block of copied points, such as a branch's history.

    They appear in the curves, but do not count towards any attempt's steps or time.
    """

    begins: bool = False


@dataclass
class FirstRewindNote:
    """A spare rewind before the real one, because TensorBoard's Python server ignores a run's first."""


@dataclass
class UnknownNote:
    """Stands for a note of ours that is damaged, or of a kind that this release does not use."""


NoteBody = (
    StartNote
    | StopNote
    | RewindNote
    | ReopenNote
    | ExitNote
    | ClockNote
    | SavedNote
    | EmbeddingNote
    | ThreadNote
    | SumsNote
    | ProvenanceNote
    | SharedFailureNote
    | TimeSpentNote
    | AlertNote
    | SubRunNote
    | HparamsNote
    | ArgsNote
    | HparamsCallNote
    | CopiedHistoryNote
    | FirstRewindNote
    | UnknownNote
)
_KINDS: dict[str, type[NoteBody]] = {
    "start": StartNote,
    "stop": StopNote,
    "rewind": RewindNote,
    "reopen": ReopenNote,
    "exit": ExitNote,
    "clock": ClockNote,
    "saved": SavedNote,
    "embedding": EmbeddingNote,
    "thread": ThreadNote,
    "sums": SumsNote,
    "provenance": ProvenanceNote,
    "shared_failure": SharedFailureNote,
    "spent": TimeSpentNote,
    "alert": AlertNote,
    "sub_run": SubRunNote,
    "hparams": HparamsNote,
    "hparams_call": HparamsCallNote,
    "restated": CopiedHistoryNote,
    "first_rewind": FirstRewindNote,
}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


class Note(NamedTuple):
    """A `SessionLog` record. If it `rewinds`, it supersedes all earlier points at or after `step`."""

    step: int
    wall_time: float
    rewinds: bool
    body: NoteBody | None  # None in another writer's note


def make_note(body: NoteBody, rewind_to: int | None = None, wall_time: float | None = None) -> Note:
    return Note(rewind_to or 0, wall_time or time.time(), rewinds=rewind_to is not None, body=body)


def format_body(body: NoteBody) -> str:
    return json.dumps({WRITER_NAME: FORMAT_VERSION, "event": _KIND_NAMES[type(body)], **to_json(body)})


def parse_body(message: str) -> NoteBody | None:
    """Parse a `SessionLog`'s message, or return None if another writer made it."""
    try:
        fields = json.loads(message)
    except (RecursionError, ValueError):
        return None
    if not isinstance(fields, dict) or fields.get(WRITER_NAME) is None:
        return None
    kind = _KINDS.get(str(fields.get("event")), UnknownNote)
    body: NoteBody | None = from_json(fields, kind)
    # An attempt has begun even if its details are damaged.
    return body or (StartNote() if kind is StartNote else UnknownNote())

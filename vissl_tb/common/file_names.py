"""Every name that this library gives to a file or a folder. Released names must never change.

    <checkpoint folder>/tb_logs/<job id>/     a log; its sub-runs and branches are logs too
        events.out.tfevents.<time>.<host>     the points and notes; all else can be rebuilt from these
        vissl_tb.index                        a cache that spares a resume from reading the event files
        vissl_tb.owner                        the token of the attempt that may write
        vissl_tb.pulse                        the heartbeat of a living writer

A plain log has only these four files. `docs/format.md` describes what is in them.
"""

import re
from collections import Counter

from vissl_tb.common.text import path_component, short_hash

LOGS_FOLDER = "tb_logs"
INDEX_NAME = "vissl_tb.index"
OWNER_NAME = "vissl_tb.owner"
HEARTBEAT_NAME = "vissl_tb.pulse"
SUBMITTED_NAME = "vissl_tb.submitted"  # from `launch` until the job opens its log
LAUNCHED_NAME = "vissl_tb.launched"  # the same file from then on
FOLDER_RECORDS = "vissl_tb.folders"  # under `vissl-tb run`: which of the script's folders each run came from
CLOCK_PREFIX = ".clock-"  # of a file that exists for an instant, to read the file server's clock

CSV_FOLDER = "csv"
CSV_SUFFIX = ".csv"
CSV_POSITION_NAME = "vissl_tb.csv-position"
PROJECTOR_CONFIG_NAME = "projector_config.pbtxt"

ARCHIVE_PREFIX = "earlier-"  # with a number: the run as it was before a rewind that no preemption explains
ASIDE_PREFIX = "aside-"  # with a number: an attempt's points that would have hidden history
EVALUATION_SUB_RUN = "evaluation"
VALIDATION_BATCHES_SUB_RUN = "validation_batches"
TEST_BATCHES_SUB_RUN = "test_batches"
HISTORY_DRAFT = ".history-{}.draft"  # a branch's copy of its parent's points, while it is being made

# TensorBoard reads a folder's event files in the order of their names.
FIRST_EVENT_FILE = "events.out.tfevents.0000000000"
COPIED_EVENT_FILE = f"{FIRST_EVENT_FILE}.copy"  # all of an archived or compacted run

UNFINISHED_COPY_NAME = "UNFINISHED.txt"  # in the target of `vissl-tb compact`, until the copy is whole

# A log whose steps come in any order keeps each write as a part, and shows them in sorted event files.
PARTS_FOLDER = "unordered"
PART = re.compile(r"\d{9}-\w+\.part")
SORTED_VIEW = re.compile(r"(?P<prefix>.*)\.sorted-(?P<parts>\d{9})-(?P<revision>\d{4})-(?P<digest>\w{10})")

# Beside the checkpoints, and not in a log.
LAST_CHECKPOINT_NAME = "last_checkpoint"
BRANCHES_FOLDER = "branches"
SUBMITIT_FOLDER = "submitit"
HPARAMS_SUB_RUN = re.compile(r"hparams-[0-9a-f]{10}-\d+$")  # as `hparams_sub_run` names it
REQUEUE_COUNT_NAME = "{}_requeues"
ENDING_MARK_NAME = "{}_ending"  # in submitit's folder; the first rank to end badly writes it
FILE_STORE_NAME = ".{}.vissl_tb"  # beside the file of a process group's `FileStore`
TABLE_PART = ".{table}.{token}.part"  # one rank's rows of a `SampleTable`
DRAFT = ".{}.draft"  # what is about to replace a file

SNAPSHOTS_FOLDER = "code"  # in the user's state folder
SNAPSHOT_DIFF_NAME = ".vissl_tb.diff"

_hparams_calls = Counter[tuple[str, str]]()


def is_event_file(name: str) -> bool:
    """Return whether a file of this name holds events. Unity puts a `.meta` file beside each."""
    return "tfevents" in name and not name.endswith((".profile-empty", ".meta"))


def event_file_name(wall_time: float, host: str, suffix: str, after: str) -> str:
    """Name a new event file so that it sorts `after` another one, even if this host's clock is behind."""
    name = f"events.out.tfevents.{int(wall_time):010d}.{path_component(host)[:64]}{suffix}"
    if name > after:
        return name
    numbered = re.fullmatch(r"(.*)\.next(\d{6})", after)
    return f"{numbered[1]}.next{int(numbered[2]) + 1:06d}" if numbered else f"{after}.next000001"


def part_name(parts_before: int, token: str) -> str:
    return f"{parts_before:09d}-{token}.part"


def sorted_view_name(prefix: str, parts: int, revision: int, digest: str) -> str:
    return f"{prefix}.sorted-{parts:09d}-{revision:04d}-{digest}"


def hparams_sub_run(folder: str, content: object) -> str:
    """Name a call of `add_hparams` by its content and its count, so a resumed script gets the same name."""
    digest = short_hash(repr(content))
    _hparams_calls[folder, digest] += 1
    return f"hparams-{digest}-{_hparams_calls[folder, digest]}"

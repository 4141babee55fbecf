"""Defines what a log's records decode to, and what a tag's name says about its role.

This needs no protobuf, which is slow to import. `decoder.py` makes the entries.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vissl_tb.log.format.notes import Note

LEARNING_RATE_TAG = "Training/Learning_rate"
DIVERGED_AFTER_POINTS = 3  # that are not finite, in a row, of a tag that is no loss
HPARAMS_PREFIX = "_hparams_/"
HPARAMS_TAG = f"{HPARAMS_PREFIX}session_start_info"
ALERTS_TAG = "Job/alerts"
TIMED_PREFIXES = ("Job/", "System/")  # our tags that are written every few seconds, at the latest step
EMBEDDING_PREFIX = "_projector_/"  # with its tag, this stands for an embedding, which is in no event file


def is_loss(tag: str) -> bool:
    return "loss" in tag.lower()


def overflows_routinely(tag: str) -> bool:
    """Return whether the tag is infinite now and then in a healthy job, as gradients are under fp16."""
    return not is_loss(tag) and ("grad" in tag.lower() or "norm" in tag.lower())


_BUILT_IN_PREFIXES = (
    "activations/",
    "Gradient_norms/",
    "Gradients/",
    "Job/",
    "Memory/",
    "Parameter_norms/",
    "Parameters/",
    "Speed/",
    "System/",
    "Training/Gradient_norm",
    "Training/Learning_rate",
    "Training/Parameter_norm",
    "Training/Samples_seen",
    "Training/Tokens_seen",
)


def is_built_in(tag: str) -> bool:
    """Return whether the hook writes this tag by itself. People look for their own tags first."""
    return tag.startswith(_BUILT_IN_PREFIXES)


class Points(NamedTuple):
    """The values of some tags at one step.

    If `scalar` is false, they are checksums of images, texts and such. The *clock* is the step of the last
    `on_step` before they were logged. `clock` is None if that is `step`, or if the attempt has no clock.
    """

    step: int
    wall_time: float
    tags: tuple[str, ...]
    values: Sequence[float]
    scalar: bool = True
    clock: int | None = None


class Column(NamedTuple):
    """Some points of one tag."""

    steps: Sequence[int]
    values: Sequence[float]
    wall_times: Sequence[float]


class ScalarColumns(NamedTuple):
    """The points of many scalar events in a row, with the first one's time. `BulkDecoder` gives these."""

    wall_time: float
    by_tag: dict[str, Column]


class ForeignFile(NamedTuple):
    """The first record of a file that another writer began, such as torch's."""

    wall_time: float


class Stepless(NamedTuple):
    """A record with no points.

    It `is_content` if it is a graph or the like, and not a version or placeholder.
    """

    is_content: bool


Entry = Points | ScalarColumns | Note | ForeignFile | Stepless

_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python


def new_points(
    step: int, wall_time: float, tags: tuple[str, ...], values: Sequence[float], clock: int | None = None
) -> Points:
    """Make `Points` of scalars. This is for hot loops: it takes half the time of the constructor."""
    return _new_tuple(Points, (step, wall_time, tags, values, True, clock))

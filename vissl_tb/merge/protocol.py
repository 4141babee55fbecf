"""The messages that ranks and rank 0 send each other, and their bytes. Nothing is pickled.

A packet is a `HEADER`, float64 numbers, and a description of those in JSON. Ranks that run the same
program send the same description, so rank 0 parses it once and reads their numbers as one matrix.
"""

import json
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.cache import Cache, size_of_tags
from vissl_tb.common.records import CompletionRule, RankProgress, Reduction, Tags

# `sender` is a random id that tells a rank's hooks apart, and `serial` counts that hook's messages from 1.
HEADER = np.dtype([(name, "<u4") for name in ("size", "numbers_end", "attempt", "rank", "sender", "serial")])
# For each rank: the sender that rank 0 listens to, its last message that was taken, and its last flush
# that was answered.
ACK = np.dtype([(name, "<u4") for name in ("sender", "taken", "answered")])
_SIZES = struct.Struct("<II")


StepSpan = tuple[int, int]  # a first and a last step


class RankState(IntEnum):
    """What rank 0 knows of a rank's hook. The order matters: ranks up to `FAILED` are waited for."""

    UNHEARD = 0
    OPEN = 1
    FAILED = 2  # it closed because of an error, so steps that it never reported stay incomplete
    CLOSED = 3
    LEFT = 4  # it closed, but may have been meant for another attempt: the rank's next hook may join
    ABSENT = 5  # it started no hook


class RankUpdate(NamedTuple):
    """How far a rank has come. All its values up to `reach` have been delivered, or are in `lost`."""

    reach: RankProgress = RankProgress()
    state: RankState = RankState.OPEN
    lost: tuple[StepSpan, ...] = ()  # the steps of values that it had to drop, oldest first
    is_resting: bool = False  # it has flushed, and done nothing since


class MetricEntry(NamedTuple):
    """Describes `width` numbers of a message: a wall time, a weight, and the values of `tags`.

    `horizon` is the rank's position at the time, which is above `step` if it logged an earlier step.
    """

    step: int
    horizon: int
    rule: CompletionRule
    reduction: Reduction
    tags: Tags
    width: int
    clock: int | None = None


@dataclass
class Message:
    """What a rank sends to rank 0. The `entries` describe the `numbers`, in order."""

    progress: RankUpdate
    entries: list[MetricEntry] = field(default_factory=list)
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    flush_sec: float | None = None  # asks for a sync, and says how long the rank will wait
    is_goodbye: bool = False  # the rank has read the answer to its close
    reports: list[dict[str, Any]] = field(default_factory=list)  # about the rank's health
    host: str = ""  # in a rank's first message


@dataclass
class MessageBatch:
    """The same message from several ranks, with a row of `numbers` for each."""

    ranks: NDArray[np.intp]
    message: Message
    numbers: NDArray[np.float64]


class FlushResult(NamedTuple):
    """Rank 0's answer to a flush. `ranks` and `tag` name what it does not cover, if anything."""

    ranks: str = ""
    tag: str = ""
    is_synced: bool = True


@dataclass
class CollectorStatus:
    """What rank 0 publishes for a group of ranks. An `ACK` for each of them follows it."""

    attempt: int
    start_step: int | None
    process: str = ""  # tells rank 0's next hook from a restarted job
    round: int = 0
    position: int = -1
    is_closed: bool = False
    model: str = ""  # a hash of its parameters' names and shapes
    question: tuple[int, str] = (0, "")  # its number and kind
    flush_results: dict[str, FlushResult] = field(default_factory=dict)  # by rank

    def encode(self, acks: NDArray[Any]) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n" + acks.tobytes()

    @classmethod
    def decode(cls, data: bytes) -> tuple["CollectorStatus", NDArray[Any]]:
        fields, _, acks = data.partition(b"\n")
        return cls(**json.loads(fields)), np.frombuffer(acks, ACK)


class Packer:
    """Turns a sender's messages into packets. A set of tags is spelt out once, and then goes by its hash."""

    def __init__(self) -> None:
        self._keys: Cache[Tags, str] = Cache(4 << 20)

    def pack(
        self, message: Message, *, attempt: int, rank: int, sender: int, serial: int, again: bool
    ) -> bytes:
        """Return a packet.

        One that is sent `again` spells out all its tags, as rank 0 may have forgotten some.
        """
        entries, spelt = [], {}
        for entry in message.entries:
            key = known = self._keys.get(entry.tags)
            if key is None:
                digest = blake2b(json.dumps(entry.tags).encode(), digest_size=10).hexdigest()
                key = self._keys.keep(entry.tags, digest, size_of_tags(entry.tags))
            if again or known is None:
                spelt[key] = entry.tags
            step, horizon, rule, reduction, _, width, clock = entry
            entries.append((step, horizon, rule, reduction.value, key, width, clock))
        fields = [
            entries,
            spelt,
            message.progress,
            message.flush_sec,
            message.is_goodbye,
            message.reports,
            message.host,
        ]
        description = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(
            errors="surrogatepass"
        )
        numbers = np.frombuffer(message.numbers).astype("<f8", copy=False).tobytes()
        end = HEADER.itemsize + len(numbers)
        header = np.array((end + len(description), end, attempt, rank, sender, serial), HEADER)
        return header.tobytes() + numbers + description


class Unpacker:
    """Turns packets back into messages, on rank 0."""

    def __init__(self) -> None:
        self._tag_sets: Cache[str, Tags] = Cache(64 << 20)

    def unpack(self, inboxes: Iterable[bytes]) -> Iterator[tuple[NDArray[Any], MessageBatch]]:
        """Yield the packets' headers and messages, with equal messages in one batch.

        Packets with an unknown set of tags are left out, so they will be sent again.
        """
        alike: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for inbox in inboxes:
            offset, end = 0, len(inbox)
            while offset < end:
                size, numbers_end = _SIZES.unpack_from(inbox, offset)
                alike[inbox[offset + numbers_end : offset + size]].append(
                    inbox[offset : offset + numbers_end]
                )
                offset += size
        for description, packets in alike.items():
            if (message := self._message(description)) is not None:
                width = sum(entry.width for entry in message.entries)
                rows = np.frombuffer(b"".join(packets), [("header", HEADER), ("numbers", "<f8", (width,))])
                headers = rows["header"]
                yield headers, MessageBatch(headers["rank"].astype(np.intp), message, rows["numbers"])

    def _message(self, description: bytes) -> Message | None:
        described, spelt, (reach, state, lost, is_resting), *others = json.loads(description)
        entries = []
        for step, horizon, rule, reduction, key, width, clock in described:
            tags = self._tag_sets.get(key)
            if tags is None and key in spelt:
                tags = self._tag_sets.keep(key, tuple(spelt[key]), size_of_tags(spelt[key]))
            if tags is None:
                return None
            entries.append(
                MetricEntry(step, horizon, CompletionRule(rule), Reduction(reduction), tags, width, clock)
            )
        progress = RankUpdate(RankProgress(*reach), RankState(state), tuple(map(tuple, lost)), is_resting)
        return Message(progress, entries, array("d"), *others)

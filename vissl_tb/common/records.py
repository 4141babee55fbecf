"""The records that carry logged values from the training loop to the thread that writes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from vissl_tb.common.bucket_counts import BucketCounts

Tags = tuple[str, ...]
Hparam = bool | float | str
# What to do if a tag already has another value at a step. torch's `SummaryWriter` writes both.
OnRepeat = Literal["keep_first", "write", "replace"]
UNIT_WEIGHT = (1.0,)
INT64_LIMIT = 1 << 63  # an event holds its step in an int64
_T = TypeVar("_T")


class PendingValues(list[_T], ABC):
    """A list whose items are still being copied from a GPU. Read it only after `poll` has returned True."""

    __slots__ = ()

    @abstractmethod
    def poll(self) -> bool:
        """Fill in the items if they have arrived, and return whether they have. Any thread may call this."""


def has_arrived(items: Sequence[Any]) -> bool:
    """Return whether the items are on the host, as those of an ordinary list or tuple always are."""
    return type(items) is tuple or not isinstance(items, PendingValues) or items.poll()


class MappedValues(PendingValues[float]):
    """Numbers that are computed from other values, as soon as those have arrived."""

    __slots__ = ("_compute", "_source")

    def __init__(
        self, source: Sequence[_T], compute: Callable[[Sequence[_T]], Iterable[float]], length: int = 0
    ):
        super().__init__([0.0] * length)
        self._source: Sequence[Any] | None = source
        self._compute = compute

    def poll(self) -> bool:
        if self._source is not None and has_arrived(self._source):
            self[:] = self._compute(self._source)
            self._source = None
        return self._source is None


class Record:
    """The base of all records. When a queue is full, heavy ones, such as images, are dropped first."""

    __slots__ = ()
    is_heavy = False

    @property
    def size(self) -> int:
        """Estimate how many bytes the record holds, so that queues can limit their memory."""
        return 250

    def poll(self) -> bool:
        """Return whether all of the record's numbers are on the host."""
        return True


class Sink(Protocol):
    """Anything that takes records without making the caller wait, such as the event log."""

    def put(self, record: Record) -> bool:
        """Queue a record, and return whether it was taken."""


class NullSink:
    """Discards all records. It serves a rank that writes no log and has no rank 0 to send to."""

    def put(self, record: Record) -> bool:
        return False


# One `add_scalar` as (step, wall time, tag, value, clock), with `on_repeat="write"`. It is a bare tuple
# because the garbage collector stops tracking those. With instances, the call was 2.5 times slower.
Scalar = tuple[int, float, str, float, int | None]
SCALAR_BYTES = 160


@dataclass(slots=True)
class Scalars(Record):
    """The values of some tags at one step.

    Records of one step that follow each other are written as one event, with the last one's wall time.
    """

    step: int
    wall_time: float
    tags: Tags
    values: Sequence[float]
    weight: Sequence[float] = UNIT_WEIGHT  # one number, which may be on a GPU; 0 leaves the values out
    _: KW_ONLY
    on_repeat: OnRepeat = "keep_first"
    keeps_wall_time: bool = False  # the caller chose the time, so the values get an event of their own
    at_last_step: bool = False  # write at the log's last step, in place of `step`
    sub_run: str = ""  # write to this folder inside the log
    only_below_end: bool = False  # use `sub_run` only if the log has come further than `step`
    clock: int | None = None  # the step of the last `on_step` before the call; None stands for `step`

    @property
    def size(self) -> int:
        return scalars_size(len(self.values))

    def poll(self) -> bool:
        if type(self.values) is type(self.weight) is tuple:
            return True
        return has_arrived(self.values) and has_arrived(self.weight)


class Reduction(Enum):
    """How rank 0 combines the values of all ranks and calls for one tag and step."""

    MEAN = "mean"
    SUM = "sum"
    MIN = "min"
    MAX = "max"
    LAST = "last"  # of rank 0's own calls
    # These two are sent at every step, and go to the accumulator in place of the log.
    STEP_MEAN = "step mean"
    STEP_SUM = "step sum"
    SECTION = "section"  # the median time, the longest time and the slowest rank of a `hook.section`
    COUNTS = "counts"  # a histogram of a sharded tensor
    NORMS = "norms"  # norms of sharded tensors


class RankProgress(NamedTuple):
    """Three steps that say how far a rank has come. Each is -1 at first."""

    position: int = -1  # its last `on_step`, or the highest step that it has logged since
    stepped: int = -1  # its last `on_step`
    probed: int = -1  # the last step to which none of its probes will add


class CompletionRule(IntEnum):
    """Selects the counter that tells rank 0 when a rank has finished reporting a step.

    The first three values are indices into `RankProgress`.
    """

    LOG = 0  # the rank has moved on to a later step
    STEP = 1  # it has called `on_step` for this step
    LATE = 2  # its probes are done with this step; GPU timings come a few steps late
    GIVEN = 3  # it has given the tag; a call from another thread has no place in the order of steps


@dataclass(slots=True)
class RankScalars(Scalars):
    """One call's values, or those of some ranks merged. Rank 0 combines them with the step's others."""

    reduction: Reduction = Reduction.MEAN
    rule: CompletionRule = CompletionRule.STEP
    before: RankProgress = RankProgress()  # noqa: RUF009  # the exchange sets it to the rank's progress so far


class PackedStep(list[Any], Record):
    """The positional fields of a `RankScalars` with floats. Making a list takes no Python call."""

    __slots__ = ()

    @property
    def size(self) -> int:
        return scalars_size(len(self[2]))


def scalars_size(count: int) -> int:
    return 250 + 32 * count


@dataclass(slots=True)
class StepValues(RankScalars):
    """One step's metrics or amounts, for `AGGREGATE` and `LOG_TOTALS`. Merged, `weight` is that of all ranks.

    The tags end in a slash, so that they do not meet the same metrics' plain values in the merge.
    """


# The tags of a `STEP_SUM`. Each rank gives 1 and the count of its calls, which shows if a step was lost.
AMOUNT_TAGS = ("samples//", "tokens//", "has samples//", "has tokens//", "ranks//", "calls//")


@dataclass(slots=True)
class ShardStats(RankScalars):
    """Statistics of this rank's shards of some tensors. `merge/reductions.py` describes the `values`."""

    @property
    def size(self) -> int:
        return 4096 + 100 * len(self.tags)


@dataclass(slots=True)
class Histograms(Record):
    """The bucket counts of one tensor for each tag."""

    step: int
    wall_time: float
    tags: Tags
    counted: Sequence["BucketCounts"]
    on_repeat: OnRepeat = "keep_first"
    clock: int | None = None
    is_heavy = True

    @property
    def size(self) -> int:
        return 8192 * len(self.tags)

    def poll(self) -> bool:
        return has_arrived(self.counted)


@dataclass(slots=True)
class Encoded(Record):
    """A finished `Event` message that holds no scalar, such as an image, a text or a graph."""

    event: Any
    sub_run: str = ""
    is_heavy: bool = True
    clock: int | None = None

    @property
    def size(self) -> int:
        return 1024 + int(self.event.ByteSize())


@dataclass(slots=True)
class Embedding(Record):
    """The files of one `add_embedding`, and its entry in the projector's config."""

    info: Any  # an `EmbeddingInfo`, whose `tensor_name` is `<tag>:<step>`
    files: dict[str, bytes]  # by path inside the log
    wall_time: float
    clock: int | None = None
    is_heavy = True

    @property
    def size(self) -> int:
        return 1024 + sum(map(len, self.files.values()))


@dataclass(slots=True)
class HparamsRecord(Record):
    """One `add_hparams`. It goes into the run, or into a sub-run if it would replace something there."""

    hparams: list[Encoded]
    metrics: Scalars
    clock: int | None = None

    def poll(self) -> bool:
        return self.metrics.poll()

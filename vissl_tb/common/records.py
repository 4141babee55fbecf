"""What travels from the training loop to the disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from vissl_tb.common.bucket_counts import BucketCounts

Tags = tuple[str, ...]
Hparam = bool | float | str
UNIT_WEIGHT = (1.0,)
_T = TypeVar("_T")


class PendingValues(list[_T], ABC):
    """A list whose items are still on their way from a device. Read it once `fill` has said so."""

    __slots__ = ()

    @abstractmethod
    def poll(self) -> bool:
        """Whether they have arrived. Any thread may ask."""


def has_arrived(items: Sequence[Any]) -> bool:
    return type(items) is tuple or not isinstance(items, PendingValues) or items.poll()


class MappedValues(PendingValues[float]):
    """Numbers that are worked out from others, once those have arrived."""

    __slots__ = ("_source", "_work_out")

    def __init__(
        self, source: Sequence[_T], work_out: Callable[[Sequence[_T]], Iterable[float]], length: int = 0
    ):
        super().__init__([0.0] * length)
        self._source: Sequence[Any] | None = source
        self._work_out = work_out

    def poll(self) -> bool:
        if self._source is not None and has_arrived(self._source):
            self[:], self._source = self._work_out(self._source), None
        return self._source is None


class Record:
    """Heavy records give way to the others when memory is short."""

    __slots__ = ()
    is_heavy: ClassVar[bool] = False

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return 250

    def poll(self) -> bool:
        """Whether all its numbers are on the host."""
        return True


# One `add_scalar`: its step, wall time, tag and value. It is a bare tuple because the garbage collector
# stops tracking those. With instances, its full collections made the call 2.5 times as slow.
Scalar = tuple[int, float, str, float]
SCALAR_BYTES = 160


@dataclass(slots=True)
class Scalars(Record):
    """Those of one step that follow each other share an event, and the last one's time."""

    step: int
    wall_time: float
    tags: Tags
    values: Sequence[float]

    @property
    def size(self) -> int:
        return 250 + 32 * len(self.values)

    def poll(self) -> bool:
        return has_arrived(self.values)


@dataclass(slots=True)
class Verbatim(Scalars):
    """A writer's or a framework's own. As with the stock writer, another value at a step is written too."""


class Reduction(Enum):
    MEAN = "mean"
    SUM = "sum"
    MIN = "min"
    MAX = "max"
    SECTION = "section"  # of its time, the step's, and whether it ran in the interval before
    COUNTS = "counts"  # these two are of a `ShardStats`
    NORMS = "norms"


class CompletionRule(IntEnum):
    """What tells that a rank will add nothing more to a step. It is also a field of `RankProgress`."""

    LOG = 0  # it has moved on to a later step
    STEP = 1  # it has called `on_step` there
    LATE = 2  # its probes are done with that step


class RankProgress(NamedTuple):
    """How far a rank has come."""

    position: int = -1  # its last `on_step`, or the highest step that it has logged since
    stepped: int = -1
    probed: int = -1


@dataclass(slots=True)
class RankScalars(Scalars):
    """One rank's part in scalars that describe the whole job. The exchange sets `before`."""

    weight: Sequence[float] = UNIT_WEIGHT
    reduction: Reduction = Reduction.MEAN
    rule: CompletionRule = CompletionRule.STEP
    before: RankProgress = RankProgress()  # noqa: RUF009

    def poll(self) -> bool:
        if type(self.values) is type(self.weight) is tuple:
            return True
        return has_arrived(self.values) and has_arrived(self.weight)


@dataclass(slots=True)
class ShardStats(RankScalars):
    """A statistic of this rank's shards of some tensors, in several numbers for each: see `pieces.py`."""

    @property
    def size(self) -> int:
        return 4096 + 100 * len(self.tags)


@dataclass(slots=True)
class Histograms(Record):
    step: int
    wall_time: float
    tags: Tags
    counted: Sequence["BucketCounts"]
    is_verbatim: bool = False
    is_heavy: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return len(self.tags) << 13

    def poll(self) -> bool:
        return has_arrived(self.counted)


@dataclass(slots=True)
class Encoded(Record):
    """An `Event` message that holds no scalar: an image, a text, a graph."""

    event: Any
    is_heavy: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return 1024 + int(self.event.ByteSize())


@dataclass(slots=True)
class Embedding(Record):
    info: Any  # an `EmbeddingInfo`, whose `tensor_name` is `<tag>:<step>`
    files: dict[str, bytes]  # by path inside the log
    is_heavy: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return 1024 + sum(map(len, self.files.values()))


@dataclass(slots=True)
class RoutedRecord(Record):
    """A record in an event of its own: in a sub-run, at its own time, or at the log's last step."""

    record: Scalars | Encoded
    sub_run: str = ""
    at_last_step: bool = False
    only_below_end: bool = False  # it goes to the sub-run only if the log has come further than its step

    @property
    def size(self) -> int:
        return 250 + self.record.size

    def poll(self) -> bool:
        return self.record.poll()


@dataclass(slots=True)
class HparamsRecord(Record):
    """One `add_hparams`. It goes into the run, or into a sub-run if that has other hyperparameters."""

    hparams: list[Encoded]
    metrics: RoutedRecord

    def poll(self) -> bool:
        return self.metrics.poll()


class Sink(Protocol):
    def put(self, record: Record) -> bool:
        """Returns at once, and says whether the record was taken."""


class NullSink:
    """The sink of a rank that neither writes nor has anyone to tell."""

    def put(self, record: Record) -> bool:
        return False

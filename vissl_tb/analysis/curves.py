"""Reads the curves of any writer's log without the superseded points: as lists, columns or a data frame."""

import math
import os
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.analysis.experiments import Experiment, experiments_under
from vissl_tb.analysis.runs import Role, Run, changes_of, check_patterns, matches, warn_of_damage
from vissl_tb.analysis.segments import Segment, segments_of
from vissl_tb.common.reporting import import_extra, logger
from vissl_tb.log.format.bulk import BulkDecoder
from vissl_tb.log.format.entries import Column, Points, ScalarColumns
from vissl_tb.log.layout import event_files, find_logs
from vissl_tb.log.read.index import Index, is_long_and_foreign, read_new_records
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.timeline import Change, Rewind, Timeline, columns_of

if TYPE_CHECKING:
    import pandas

Curves = dict[str, list[tuple[int, float]]]


def read_scalars(log_dir: str | os.PathLike[str]) -> Curves:
    """Read all scalar curves from a folder of event files. Any writer may have made it, and may still run.

    A damaged file gives its readable part, and a warning.

    Args:
        log_dir: The folder that holds the event files, such as `hook.log_dir`.

    Returns:
        `{tag: [(step, value), ...]}`, with ascending steps and without superseded points.

    Raises:
        OSError: If the folder cannot be read.
    """
    log = Path(log_dir)
    if not event_files(log) and (nested := find_logs(log)):
        message = "vissl_tb: %s has no event file of its own; did you mean %s? read_dataframe reads all runs."
        logger.warning(message, log_dir, nested[0])
    curves: Curves = {}
    packed_steps, steps = None, list[int]()
    for tag, column in read_columns(log).items():
        if column.steps != packed_steps:  # most tags have the same steps, and can share those objects
            packed_steps, steps = column.steps, list(column.steps)
        curves[tag] = list(zip(steps, column.values, strict=True))
    return curves


def read_columns(log: Path) -> dict[str, Column]:
    return CurveReader(log).read()


class CurveReader:
    """Reads the `wanted` scalar tags of a log. Each `read` goes on where the last one ended.

    With `joins_scalars`, which is faster, a step's points may all get the first one's wall time.
    """

    def __init__(
        self, log: Path, wanted: Callable[[str], bool] = lambda tag: True, *, joins_scalars: bool = True
    ) -> None:
        self.abandoned = defaultdict[str, list[Column]](list)  # the stretches that rewinds have cut
        self._log, self._wanted, self._position = log, wanted, BEGINNING
        self._timeline = Timeline(decoder=BulkDecoder(joins_scalars=joins_scalars))
        self._curves: dict[str, _Curve] = {}

    def read(self, redone: Rewind | None = None) -> dict[str, Column]:
        """Return each tag's surviving points by step, without what a later job has `redone`."""
        self._take(changes_of(self._log, self._timeline, self._position))
        self._cut(redone or Rewind())
        return {tag: curve.sorted() for tag, curve in self._curves.items() if curve.steps}

    def read_with_index(self) -> Index:
        """Begin by making the log's index from the same pass, since another writer's log has none."""
        changes: list[Change] = []
        index = read_new_records(self._log, Index(), warn_of_damage, changes)
        self._take(changes)
        self._timeline = index.overview.timeline()
        return index

    def _take(self, changes: Iterable[Change]) -> None:
        curves = self._curves
        for change in as_columns(changes):
            if isinstance(change, ScalarColumns):
                for tag in filter(self._wanted, change.by_tag):
                    curves.setdefault(tag, _Curve()).extend(change.by_tag[tag])
            elif isinstance(change, Rewind):
                self._cut(change)
            elif isinstance(change, Position):
                self._position = change

    def _cut(self, rewind: Rewind) -> None:
        for tag in rewind.affected(self._curves):
            if (tail := self._curves[tag].cut(rewind.first_superseded(tag))).steps:
                self.abandoned[tag].append(tail)


class CurveReaders:
    """Reads joined runs. With `keeps`, it holds on to their points, and later reads only what is new."""

    def __init__(self, wanted: Callable[[str], bool], *, keeps: bool = False) -> None:
        self.abandoned: dict[str, list[Column]] = {}  # in the run that was read last
        self._wanted, self._keeps = wanted, keeps
        self._readers: dict[Path, CurveReader] = {}

    def joined(self, segments: Sequence[Segment]) -> dict[str, Column]:
        """Return the curves as an unbroken run would have them."""
        curves: defaultdict[str, _Curve] = defaultdict(_Curve)
        self.abandoned = {}
        for run, redone in segments:
            reader = self._readers.get(run.log) or CurveReader(run.log, self._wanted)
            self._readers.update({run.log: reader} if self._keeps else {})
            for tag, column in reader.read(redone).items():
                curves[tag].extend(column)
            for tag, stretches in reader.abandoned.items():
                self.abandoned.setdefault(tag, []).extend(stretches)
        return {tag: curve.sorted() for tag, curve in curves.items()}


def as_columns(changes: Iterable[Change]) -> Iterator[Change]:
    """Yield a log's changes, with all scalars as `ScalarColumns`, and no other points."""
    events: list[Points] = []
    for change in changes:
        if type(change) is Points:
            if change.scalar:
                events.append(change)
            continue
        if events:
            yield ScalarColumns(events[0].wall_time, columns_of(events))
            events = []
        yield change


class Smoother:
    """TensorBoard's smoothing: a moving average, with its start's bias taken out.

    It takes a curve in parts.
    """

    def __init__(self, weight: float) -> None:
        self._weight, self._average, self._share = weight, 0.0, 0.0

    def smooth(self, values: list[float]) -> list[float]:
        weight, average, share, smoothed = self._weight, self._average, self._share, []
        for value in values if weight else ():
            if math.isfinite(value):
                average, share = weight * average + (1 - weight) * value, weight * share + (1 - weight)
            smoothed.append(average / share if math.isfinite(value) else value)
        self._average, self._share = average, share
        return smoothed if weight else values


class GroupCurve(NamedTuple):
    """The mean and the sample's standard deviation at each step, of the `n` runs that are finite there."""

    steps: NDArray[np.float64] | NDArray[np.int64]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    n: NDArray[np.int64]


def group_curve(curves: Sequence[tuple[Any, Any]]) -> GroupCurve:
    """Combine some curves, each given as its ascending steps and its values."""
    own_steps = [np.asarray(curve[0]) for curve in curves]
    others = [it for it in own_steps if not np.array_equal(it, own_steps[0])]  # mostly none, or few
    steps = np.unique(np.concatenate([own_steps[0], *others]))
    parts: list[tuple[slice | NDArray[np.intp], NDArray[np.float64]]] = []
    for own, (_, given) in zip(own_steps, curves, strict=True):
        is_finite = np.isfinite(values := np.asarray(given, np.float64))
        if len(own) == len(steps) and is_finite.all():  # a slice is many times faster than indices
            parts.append((slice(None), values))
        else:
            parts.append((np.searchsorted(steps, own[is_finite]), values[is_finite]))
    n, sums, squares = np.zeros(len(steps), np.int64), np.zeros(len(steps)), np.zeros(len(steps))
    with np.errstate(all="ignore"):
        for places, values in parts:
            n[places] += 1
            sums[places] += values
        mean = sums / n
        for places, values in parts:
            squares[places] += (values - mean[places]) ** 2
        return GroupCurve(steps[n > 0], mean[n > 0], np.sqrt(squares / (n - 1))[n > 0], n[n > 0])


def curves_of(experiment: Experiment, names: Sequence[str], readers: CurveReaders) -> dict[str, Column]:
    """Return those of the named curves that an experiment has, joined across its jobs."""
    sources = {name: source for name in names if (source := experiment.curve_named(name))}
    paths = sorted({path for path, _ in sources.values()}, reverse=True)  # the main run is read last
    by_path = {path: readers.joined(segments_of(experiment.runs[path])) for path in paths}
    return {name: by_path[path][tag] for name, (path, tag) in sources.items() if tag in by_path[path]}


def tags_behind(experiments: Sequence[Experiment], names: Sequence[str]) -> frozenset[str]:
    """Return the tags to read for some curves' names, which may begin with a sub-run's path."""
    return frozenset(source[1] for it in experiments for name in names if (source := it.curve_named(name)))


def smoothed(column: Column, weight: float) -> NDArray[np.float64]:
    return np.array(Smoother(weight).smooth(list(column.values)) if weight else column.values, np.float64)


class _Curve:
    """One tag's points so far. They are sorted only when a step has repeated or gone backwards."""

    def __init__(self) -> None:
        self.steps, self._values, self._wall_times = array("q"), array("d"), array("d")
        self._sorted_count = 0  # so many of the first points are known to have ascending steps

    def extend(self, column: Column) -> None:
        self.steps.frombytes(np.ascontiguousarray(column.steps, np.int64).view(np.uint8).data)
        self._values.frombytes(np.ascontiguousarray(column.values, np.float64).view(np.uint8).data)
        self._wall_times.frombytes(np.ascontiguousarray(column.wall_times, np.float64).view(np.uint8).data)

    def cut(self, step: int) -> Column:
        """Remove the points from this step on, and return them."""
        place = self._sorted_count = bisect_left(self.sorted().steps, step)
        tail = Column(self.steps[place:], self._values[place:], self._wall_times[place:])
        del self.steps[place:], self._values[place:], self._wall_times[place:]
        return tail

    def sorted(self) -> Column:
        """Return the points by step, with the last one of each step."""
        unchecked = np.array(self.steps[max(0, self._sorted_count - 1) :])
        if (unchecked[1:] <= unchecked[:-1]).any():
            steps, values, wall_times = self.steps, self._values, self._wall_times
            last = len(steps) - 1 - np.unique(steps[::-1], return_index=True)[1]
            self.steps = array("q", np.take(steps, last).tobytes())
            self._values = array("d", np.take(values, last).tobytes())
            self._wall_times = array("d", np.take(wall_times, last).tobytes())
        self._sorted_count = len(self.steps)
        return Column(self.steps, self._values, self._wall_times)


def read_dataframe(
    path: str | os.PathLike[str], tags: str | Iterable[str] | None = None, *, everything: bool = False
) -> "pandas.DataFrame":
    """Read the scalars of all experiments below a folder, as unbroken runs would have them.

    This needs the extra `[pandas]`.

    Args:
        path: A folder with any writer's logs in or below it.
        tags: Shell-style patterns, such as `["val/*"]`. The default is all tags.
        everything: Also read `earlier-N`, `aside-N`, and what a later job has redone.

    Returns:
        A row for each point, with the columns `run, tag, step, wall_time, value, experiment, role`, and a
        column `hparams/<key>` for each hyperparameter. `run` is the log's path below `path`.

    Raises:
        ImportError: If pandas is not installed.
        ValueError: If the folder has no log, or a pattern matches no tag.
    """
    pd, folder = import_extra("pandas", "pandas", "read_dataframe"), Path(path)
    patterns = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
    seen: set[str] = set()

    @cache
    def is_wanted(tag: str) -> bool:
        seen.add(tag)
        return patterns is None or matches(tag, patterns)

    curves: list[tuple[Experiment, Run, str]] = []
    arrays: dict[str, list[np.ndarray]] = {"step": [], "wall_time": [], "value": []}
    readers = {log: CurveReader(log, is_wanted) for log in find_logs(folder) if is_long_and_foreign(log)}
    indexes = {log: reader.read_with_index() for log, reader in readers.items()}
    for experiment in experiments_under(folder, asks_slurm=False, indexes=indexes):
        for run, redone in _segments(experiment, everything):
            reader = readers.pop(run.log, None) or CurveReader(run.log, is_wanted, joins_scalars=False)
            for tag, column in sorted(reader.read(redone).items()):
                curves.append((experiment, run, tag))
                arrays["step"].append(np.array(column.steps, np.int64))
                arrays["wall_time"].append(np.array(column.wall_times, np.float64))
                arrays["value"].append(np.array(column.values, np.float64))
    check_patterns(patterns or (), seen)
    hparams = [
        run.hparams if run.role is Role.ARCHIVE and run.hparams else it.hparams for it, run, _ in curves
    ]
    per_curve = {
        "run": [os.path.relpath(run.log, folder) for _, run, _ in curves],
        "tag": [tag for _, _, tag in curves],
        "experiment": [experiment.name for experiment, _, _ in curves],
        "role": [run.role.value for _, run, _ in curves],
        **{f"hparams/{key}": [it.get(key) for it in hparams] for key in sorted(set().union(*hparams))},
    }
    lengths = [len(steps) for steps in arrays["step"]]
    columns = {name: pd.Series(values).array.repeat(lengths) for name, values in per_curve.items()}
    columns |= {name: np.concatenate(parts or [np.zeros(0)]) for name, parts in arrays.items()}
    names = dict.fromkeys(["run", "tag", *arrays, *per_curve])
    frame: pandas.DataFrame = pd.DataFrame({name: columns[name] for name in names}, copy=False)
    return frame


def _segments(experiment: Experiment, everything: bool) -> list[Segment]:
    if everything:
        return [Segment(run) for job in experiment.all_jobs for run in job.runs]
    return [segment for runs in experiment.runs.values() for segment in segments_of(runs)]

"""A subclass of torch's `SummaryWriter` that writes to an attempt's log, and its stand-in on other ranks."""

import functools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter, SummaryWriter

from vissl_tb.api.attempt import Attempt, LogTarget, joining_lock
from vissl_tb.api.event_file_writer import EventFileWriter
from vissl_tb.common.file_names import PROJECTOR_CONFIG_NAME
from vissl_tb.common.records import (
    INT64_LIMIT,
    Embedding,
    Encoded,
    Histograms,
    Hparam,
    HparamsRecord,
    Scalars,
    Sink,
)
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import path_component
from vissl_tb.common.worker import FlushLevel
from vissl_tb.config.options import Options
from vissl_tb.device.compiling import is_compiling, never_compiled, run_uncompiled
from vissl_tb.device.cuda import UnreadableTensor, gpu, refuses_capture, require_values, warn_of_skipping
from vissl_tb.device.histograms import count_values
from vissl_tb.device.transfer import copy_to_host, is_flattened_shard, whole_tensor
from vissl_tb.device.values import read_hparams, read_metrics, read_number, read_tag
from vissl_tb.log.format.summaries import hparams_summaries

_Method = TypeVar("_Method", bound=Callable[..., None])


def _step_of(global_step: Any) -> int:
    step = 0 if global_step is None else int(global_step)
    if not -INT64_LIMIT <= step < INT64_LIMIT:
        raise ValueError(f"step {step} does not fit in 64 bits")
    return step


def _time_of(walltime: float | None) -> float:
    return time.time() if walltime is None else float(walltime)


def _read_scalars(metrics: Mapping[Any, Any], global_step: Any, walltime: float | None) -> Scalars:
    """Make a record of a writer's values. As in torch's writer, a second value at a step is written too."""
    step, wall_time = _step_of(global_step), _time_of(walltime)
    tags, values = read_metrics(metrics)
    return Scalars(step, wall_time, tags, values, on_repeat="write", keeps_wall_time=walltime is not None)


def put_hparams(sink: Sink, hparams: Mapping[str, Hparam], metrics: Sequence[str]) -> None:
    """Queue hyperparameters, together with the tags to compare runs by."""
    for record in _encoded_hparams(hparams, metrics, {}):
        sink.put(record)


def _reads_tensors(method: _Method) -> _Method:
    """Decorate an `add_*` method so that a tensor with no values, or a full GPU, costs only a warning."""

    @never_compiled
    @functools.wraps(method)
    def add(self: "LogWriter", *args: Any, **kwargs: Any) -> None:
        if refuses_capture(self._reporter):
            return
        try:
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, torch.Tensor) and not is_flattened_shard(argument):
                    require_values(argument)
            method(self, *args, **kwargs)
        except (UnreadableTensor, torch.cuda.OutOfMemoryError) as error:
            warn_of_skipping(args[0] if args and isinstance(args[0], str) else method.__name__, error)

    return cast(_Method, add)


def _encoded_hparams(
    hparams: Mapping[str, Hparam], metrics: Sequence[str], domains: Mapping[str, Sequence[Hparam]]
) -> list[Encoded]:
    return [
        Encoded(Event(wall_time=time.time(), summary=it), is_heavy=False)
        for it in hparams_summaries(hparams, metrics, domains)
    ]


class _BorrowedEventFileWriter(EventFileWriter):
    """Lies below the `add_*` methods that a `LogWriter` inherits, and uses that writer's attempt."""

    add_event = EventFileWriter._put  # `purge_step` is that writer's business

    def __init__(self, writer: "LogWriter") -> None:
        self._writer, self._sub_run, self.known_tags = writer, "", set()

    def open_log(self) -> None:
        """Leave that to the writer. `vissl-tb run` calls this for every subclass of torch's."""

    def attempt(self) -> Attempt:
        return self._writer._sink()

    def get_logdir(self) -> str:
        return str(self._writer.log_dir)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class LogWriter(SummaryWriter):
    """A `SummaryWriter` whose calls never wait for storage, and whose points survive a resume.

    A writer that `owns_attempts` opens one when a call needs it, and `close` ends it. A hook's writer uses
    the hook's attempt, so its `close` only flushes.
    """

    _is_guest = False  # it has joined another writer's attempt, which is not its to close

    def __init__(self, options: Options, target: LogTarget, *, owns_attempts: bool) -> None:
        self._options, self._target, self._owns_attempts = options, target, owns_attempts
        self._attempt: Attempt | None = None
        self._reporter = WarningReporter()
        self._known_tags: set[str] = set()
        self._below: Any = FileWriter.__new__(FileWriter)  # its constructor would make an event file
        self._below.event_writer = _BorrowedEventFileWriter(self)
        super().__init__(str(target.directory))

    def attach(self, attempt: Attempt) -> None:
        """Write to this attempt's log from now on."""
        assert attempt.log is not None
        self._attempt, self._put_scalar, self._reporter = attempt, attempt.log.put_quickly, attempt.reporter
        self._known_tags = attempt.known_tags
        self._get_file_writer()
        if attempt.directory != self._target.directory:
            self.log_dir = str(attempt.directory)
        # If this writer opens a later attempt, that goes on in the same log and supersedes nothing.
        self._target = replace(
            self._target, directory=attempt.directory, start_step=None, infers_start=self._target.is_shared
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the writer without its attempt. The copy opens one of its own when it is used."""
        return {
            **vars(self),
            "_attempt": None,
            "_put_scalar": None,
            "_known_tags": set(),
            "_owns_attempts": True,
        }

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Write one number. The arguments are those of torch's `add_scalar`.

        `new_style` and `double_precision` have no effect: the value is always a `simple_value`, which is the
        one kind of scalar that every reader can rewind.
        """
        if is_compiling():
            run_uncompiled(LogWriter.add_scalar, self, tag, scalar_value, global_step, walltime)
            return
        # The common call skips all conversions, which makes it several times faster.
        if type(scalar_value) is torch.Tensor and scalar_value.is_cpu:
            with suppress(TypeError, UnreadableTensor, ValueError):  # the general path tells of these
                scalar_value = read_number("", scalar_value)
        if (
            type(scalar_value) is float
            and type(global_step) is int
            and walltime is None
            and type(tag) is str  # an enum or NumPy's text may equal a known tag
            and tag in self._known_tags
            and self._attempt is not None
            and 0 <= global_step < INT64_LIMIT
            and self._reporter.pending_error is None
            and not (gpu.is_built and gpu.is_capturing())
        ):
            self._put_scalar((global_step, time.time(), tag, scalar_value, self._attempt.clock))
            return
        if refuses_capture(self._reporter):
            return
        if isinstance(tag, str) and not tag:  # a hook refuses an empty tag, but torch's writer takes it
            super().add_scalar(tag, scalar_value, global_step, walltime)
            return
        record = _read_scalars({tag: scalar_value}, global_step, walltime)
        if record.tags:
            self._sink().put(record)
            if type(tag) is str:
                self._known_tags.add(tag)

    @never_compiled
    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Write one number for each key, each in a sub-run that is named as by torch's `add_scalars`.

        A resume rewinds the sub-runs along with this log.
        """
        if refuses_capture(self._reporter):
            return
        sink, wall_time = self._sink(), _time_of(walltime)
        for key, value in tag_scalar_dict.items():
            record = _read_scalars({main_tag: value}, global_step, wall_time)
            if record.tags:
                record.sub_run = path_component(f"{read_tag(main_tag)}_{key}".replace("/", "_"))
                sink.put(record)

    @never_compiled
    def add_hparams(
        self,
        hparam_dict: Any,
        metric_dict: Any,
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Record hyperparameters and their results. The arguments are those of torch's `add_hparams`.

        Unlike torch's, they go into this run, unless it has other hyperparameters or one of the metrics
        already, or `run_name` is given. The step defaults to the run's last.
        """
        if refuses_capture(self._reporter):
            return
        sink, record = self._sink(), _read_scalars(metric_dict, global_step, None)
        record.sub_run, record.at_last_step = path_component(run_name or ""), global_step is None
        hparams = _encoded_hparams(read_hparams(hparam_dict), record.tags, hparam_domain_discrete or {})
        sink.put(HparamsRecord(hparams, record))

    @_reads_tensors
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Write a histogram of the finite values. The arguments are those of torch's `add_histogram`.

        With the default `bins`, a CUDA tensor is counted on its GPU. If some values are NaN or infinite,
        their number goes to the scalar `<tag>/non_finite`.
        """
        tag, step, wall_time = "" if tag == "" else read_tag(tag), _step_of(global_step), _time_of(walltime)
        sink = self._sink()
        if isinstance(values, torch.Tensor):
            values = None if is_flattened_shard(values) else whole_tensor(values)
            if values is None:
                message = f"skipping the histogram {tag!r} of a shard; give the model to on_start instead"
                self._reporter.warn("shard", message)
                return
        if isinstance(bins, str) and bins == "tensorflow" and max_bins is None:
            try:
                sink.put(Histograms(step, wall_time, (tag,), count_values([values]), on_repeat="write"))
            except Exception as error:
                if not isinstance(values, torch.Tensor):
                    raise
                warn_of_skipping(tag, error)  # any tensor is a valid argument, so this is no mistake
            return
        if isinstance(values, torch.Tensor):
            values = copy_to_host(values).to_dense().to(torch.float64, copy=True).numpy()
        numbers = np.asarray(values, dtype=np.float64)
        finite = numbers[np.isfinite(numbers)]
        if finite.size:
            super().add_histogram(tag, finite, step, bins, wall_time, max_bins)
        if finite.size < numbers.size:
            self.add_scalar(f"{tag}/non_finite", numbers.size - finite.size, step, wall_time)

    # torch's own methods serve for the rest.
    add_audio = _reads_tensors(SummaryWriter.add_audio)
    add_graph = _reads_tensors(SummaryWriter.add_graph)
    add_histogram_raw = _reads_tensors(SummaryWriter.add_histogram_raw)
    add_image = _reads_tensors(SummaryWriter.add_image)
    add_image_with_boxes = _reads_tensors(SummaryWriter.add_image_with_boxes)
    add_images = _reads_tensors(SummaryWriter.add_images)
    add_mesh = _reads_tensors(SummaryWriter.add_mesh)
    add_pr_curve = _reads_tensors(SummaryWriter.add_pr_curve)
    add_pr_curve_raw = _reads_tensors(SummaryWriter.add_pr_curve_raw)
    add_tensor = _reads_tensors(SummaryWriter.add_tensor)
    add_video = _reads_tensors(SummaryWriter.add_video)
    add_figure = never_compiled(SummaryWriter.add_figure)
    add_text = never_compiled(SummaryWriter.add_text)

    @_reads_tensors
    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """Write an embedding for the projector. The arguments are those of torch's `add_embedding`.

        torch renders the files in a scratch folder, and the writer thread stores them in the log.
        """
        sink = self._sink()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                renderer = _EmbeddingRenderer(scratch)
                renderer.add_embedding(mat, metadata, label_img, _step_of(global_step), tag, metadata_header)
                paths = [
                    p for p in Path(scratch).rglob("*") if p.is_file() and p.name != PROJECTOR_CONFIG_NAME
                ]
                files = {str(path.relative_to(scratch)): path.read_bytes() for path in paths}
        except NotADirectoryError:
            raise
        except OSError as error:
            self._reporter.storage_fault("embedding", f"skipping the embedding {tag!r}: {error}", error)
        else:
            sink.put(Embedding(renderer._projector_config.embeddings[0], files, time.time()))

    @never_compiled
    def flush(self) -> None:
        """Hand all points to the OS, where they survive a kill.

        The hook's `flush` also syncs them to the disk.
        """
        if self._attempt is not None:
            self._attempt.flush(FlushLevel.WRITTEN)
        self._reporter.raise_pending()

    def close(self) -> None:
        """Sync all points to the disk. A later call opens the log again, unless this is a hook's writer."""
        self._end(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        if self._attempt is not None and self._owns_attempts and not self._is_guest:
            with joining_lock():
                self._attempt.close(error)
        elif self._attempt is not None:
            self._attempt.flush()
        if self._owns_attempts:
            self.file_writer = self.all_writers = None  # as torch's writer does
        if error is None:
            self._reporter.raise_pending()

    def _get_file_writer(self) -> FileWriter:
        self.file_writer, self.all_writers = self._below, {self.log_dir: self._below}  # type: ignore[assignment]
        return cast(FileWriter, self._below)

    def _sink(self) -> Attempt:
        """Return the attempt that takes the records, first opening one if that is this writer's job."""
        self._reporter.raise_pending()
        attempt = self._attempt
        if attempt is None or (attempt.closed and self._owns_attempts):
            self.attach(attempt := self._open_attempt())
        attempt.on_call()
        return attempt

    def _open_attempt(self) -> Attempt:
        return Attempt(replace(self._options, standalone=True), self._target)


class _EmbeddingRenderer(SummaryWriter):
    """Has just enough of a writer for torch's `add_embedding` to write its files into a folder."""

    def __init__(self, folder: str) -> None:
        self.log_dir = folder

    def _get_file_writer(self) -> SummaryWriter:
        return self

    @staticmethod
    def _encode(rawstr: str) -> str:
        return path_component(rawstr)


class NullWriter:
    """Has the methods of a `SummaryWriter`, and does nothing. Ranks other than 0 get one."""

    def __init__(self, log_dir: Path, on_close: Callable[[], None]) -> None:
        self.log_dir = str(log_dir)
        self.close = on_close

    def get_logdir(self) -> str:
        return self.log_dir

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or not hasattr(SummaryWriter, name):
            raise AttributeError(f"'SummaryWriter' object has no attribute {name!r}")
        return lambda *args, **kwargs: None

    def __enter__(self) -> "NullWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def writer_for(options: Options, target: LogTarget) -> SummaryWriter:
    """Make a writer with an attempt of its own, or a `NullWriter` if this rank does not write."""
    if not options.enabled:
        return null_writer(target.directory)
    attempt = Attempt(options, target)
    if attempt.log is None:
        return null_writer(target.directory, attempt.close)
    writer = LogWriter(options, target, owns_attempts=True)
    writer.attach(attempt)
    return writer


def null_writer(directory: Path, on_close: Callable[[], None] = lambda: None) -> SummaryWriter:
    return cast(SummaryWriter, NullWriter(directory, on_close))

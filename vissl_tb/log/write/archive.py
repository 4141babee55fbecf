"""Keeps a run as `earlier-N`, before a rewind hides what no preemption explains."""

import itertools
import os
import shutil
from pathlib import Path

from vissl_tb.common.file_names import ARCHIVE_PREFIX, COPIED_EVENT_FILE
from vissl_tb.common.files import sync_directory
from vissl_tb.log.layout import event_files, find_logs
from vissl_tb.log.read.current_events import CurrentEvents
from vissl_tb.log.read.records import Position
from vissl_tb.log.write.appender import publish
from vissl_tb.log.write.projector import copy_embeddings

_MOST_COPIED_BYTES = 1 << 20  # the new attempt's points wait for the copy


def next_archive(run: Path) -> Path:
    folders = (run / f"{ARCHIVE_PREFIX}{number}" for number in itertools.count(1))
    return next(folder for folder in folders if not find_logs(folder))


def archive_run(run: Path, target: Path, stop: Position) -> bool:
    """Keep the run's points up to `stop`. Return True if `target` shares its files, which must not grow."""
    paths = [path for path in event_files(run) if path.name <= stop.file]
    copy_embeddings(run, target, _link_or_copy)
    if sum(path.stat().st_size for path in paths) <= _MOST_COPIED_BYTES:
        publish(target / COPIED_EVENT_FILE, CurrentEvents([run], stop=stop))
        return False
    target.mkdir(parents=True, exist_ok=True)
    for path in paths:
        _link_or_copy(path, target / path.name)
    sync_directory(target)
    return True


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # mounts of object stores have no links
        shutil.copyfile(source, target)

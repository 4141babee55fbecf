"""Finds the logs under some folders and loads those that have changed, even if a mount hangs."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.analysis.folders import belongs_to_a_job, run_name
from vissl_tb.analysis.jobs import JobReport, is_logs_folder, load_job
from vissl_tb.common.file_names import CSV_FOLDER
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.read.liveness import LivenessChecker
from vissl_tb.watch.memory import JobMemory

_HUNG_AFTER_SEC = 10.0


@dataclass
class Scan:
    """What one look has found. Folders are absolute paths, as text, since there may be thousands."""

    signatures: dict[str, str] = field(default_factory=dict)  # of every log: the sizes and times of its files
    jobs: dict[str, JobReport] = field(default_factory=dict)  # those that were loaded
    unreadable: list[str] = field(default_factory=list)


class _Place:
    """Shows the waiting thread which folder the reading thread is in, and since when."""

    def __init__(self) -> None:
        self.folder_and_time = ("", time.monotonic())
        self.is_abandoned = False


class Scanner:
    """Reads folders on a thread that is abandoned if one of them does not answer."""

    def __init__(self, base: Path, reporter: WarningReporter) -> None:
        self._base, self._reporter = base, reporter
        self._hung: dict[str, threading.Thread] = {}  # by the folder that each is stuck in

    def scan(self, folders: Iterable[Path], known: Mapping[str, JobMemory]) -> Scan:
        """Look at all logs, and load those that are not settled, and the logs that their states depend on."""
        scan, checker = Scan(), LivenessChecker()

        def load(folder: str) -> list[str]:
            scan.jobs[folder] = load_job(Path(folder), run_name(Path(folder), self._base), checker)
            return []

        def visit(folder: str) -> list[str]:
            with os.scandir(folder) as found:
                entries = list(found)
            files = [it.stat() for it in entries if belongs_to_a_job(it.name) and it.is_file()]
            if files:
                signature = (
                    f"{len(files)} {sum(it.st_size for it in files)} {max(it.st_mtime_ns for it in files)}"
                )
                scan.signatures[folder] = signature
                if folder not in known or known[folder].settled_as != signature:
                    changed.append(folder)
            skipped = CSV_FOLDER if files else ""
            return [it.path for it in entries if it.is_dir(follow_symlinks=False) and it.name != skipped]

        changed: list[str] = []
        self._for_each([str(folder) for folder in folders], visit, scan)
        self._for_each(sorted(changed, reverse=True), load, scan)
        self._for_each(_relatives(scan), load, scan)
        self._reporter.forget(("folder", it) for it in scan.jobs)
        return Scan(dict(scan.signatures), dict(sorted(scan.jobs.items())), list(scan.unreadable))

    def _for_each(self, folders: list[str], work: Callable[[str], list[str]], scan: Scan) -> None:
        """Call `work` for each folder, and for those that it returns."""
        self._hung = {folder: thread for folder, thread in self._hung.items() if thread.is_alive()}
        while folders:
            place = _Place()
            thread = threading.Thread(target=self._work, args=(folders, work, scan, place), daemon=True)
            thread.start()
            while thread.is_alive() and not place.is_abandoned:
                folder, since = place.folder_and_time
                thread.join(max(0.01, since + _HUNG_AFTER_SEC - time.monotonic()))
                if thread.is_alive() and place.folder_and_time == (folder, since):
                    place.is_abandoned, self._hung[folder] = True, thread
                    self._skip(folder, f"it has not answered for {_HUNG_AFTER_SEC:g} s", scan)

    def _work(self, folders: list[str], work: Callable[[str], list[str]], scan: Scan, place: _Place) -> None:
        while folders and not place.is_abandoned:
            folder = folders.pop()
            place.folder_and_time = (folder, time.monotonic())
            if folder in self._hung:
                scan.unreadable.append(folder)
                continue
            try:
                folders += work(folder)
            except Exception as error:  # whatever is wrong with one log, the others are still watched
                self._skip(folder, str(error) or repr(error), scan)

    def _skip(self, folder: str, reason: str, scan: Scan) -> None:
        scan.unreadable.append(folder)
        self._reporter.warn(
            ("folder", folder), f"skipping {folder!r}: {reason}. The other jobs are still watched."
        )


def _relatives(scan: Scan) -> list[str]:
    """Return the settled logs that hold a loaded one, or that may have resumed one that needs attention."""
    outer = {str(parent) for job in scan.jobs.values() for parent in job.log.parents}
    troubled = {
        str(job.log.parent)
        for job in scan.jobs.values()
        if is_logs_folder(job.log.parent) and job.needs_attention
    }
    return [
        folder
        for folder in scan.signatures
        if folder not in scan.jobs and (folder in outer or (troubled and os.path.dirname(folder) in troubled))
    ]

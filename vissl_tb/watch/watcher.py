"""Takes one look at some folders, even if a mount hangs, and tells each receiver what is new to it."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.analysis.experiments import assemble
from vissl_tb.analysis.jobs import Job, ask_scheduler
from vissl_tb.analysis.runs import Run, belongs_to_a_job, common_folder, is_logs_folder, load_run, run_name
from vissl_tb.analysis.verdicts import Process
from vissl_tb.common.file_names import CSV_FOLDER
from vissl_tb.common.reporting import WarningReporter, logger
from vissl_tb.common.text import counted
from vissl_tb.log.layout import repeated_logs
from vissl_tb.log.read.attempts import LivenessChecker
from vissl_tb.watch.delivery import Receiver, format_line
from vissl_tb.watch.events import JobMemory, StateFile, WatchEvent, is_settled, news_of

_HUNG_AFTER_SEC = 10.0
_GOOD = (Process.UNKNOWN, Process.ALIVE, Process.COMPLETED)
_MOST_UNDELIVERED = 20_000


@dataclass
class Scan:
    """What one look has found. Folders are absolute paths, as text, since there may be thousands."""

    signatures: dict[str, str] = field(default_factory=dict)  # of every log: the sizes and times of its files
    runs: dict[str, Run] = field(default_factory=dict)  # those that were loaded
    jobs: dict[str, Job] = field(default_factory=dict)  # by their main runs
    unreadable: dict[str, str] = field(default_factory=dict)  # with the reason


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

    def scan(self, folders: Sequence[Path], known: Mapping[str, JobMemory]) -> Scan:
        """Look at all logs, and load those that are not settled, and the logs that their states depend on."""
        scan, checker = Scan(), LivenessChecker()

        def load(folder: str) -> list[str]:
            scan.runs[folder] = load_run(Path(folder), run_name(Path(folder), self._base), checker)
            return []

        def visit(folder: str) -> list[str]:
            with os.scandir(folder) as found:
                entries = list(found)
            own = [it for it in entries if belongs_to_a_job(it.name) and it.is_file()]
            if own and all(it.is_symlink() for it in own):
                linking[Path(folder)] = [it.name for it in own]
            if files := [it.stat() for it in own]:
                signature = (
                    f"{len(files)} {sum(it.st_size for it in files)} {max(it.st_mtime_ns for it in files)}"
                )
                scan.signatures[folder] = signature
            skipped = CSV_FOLDER if files else ""
            inner = [it for it in entries if it.name != skipped and it.is_dir()]
            return [it.path for it in inner if not it.is_symlink() or is_new_target(it.path)]

        def is_new_target(link: str) -> bool:
            target = Path(link).resolve()
            is_new = not any(target.is_relative_to(it) or it.is_relative_to(target) for it in targets)
            targets.extend([target] if is_new else [])
            return is_new

        def read_stderr(folder: str) -> list[str]:
            return scan.jobs[folder].stderr_tail[:0]  # it may be on another mount, which may hang

        def drop_repeats(_: str) -> list[str]:
            for log in repeated_logs(linking, list(scan.signatures)):
                del scan.signatures[str(log)]
            return []

        linking: dict[Path, list[str]] = {}  # as is the folder of a script under `run --checkpoint-dir`
        targets = [Path(os.path.realpath(folder)) for folder in folders]
        self._for_each([str(folder) for folder in folders], visit, scan)
        self._for_each([str(self._base)] if linking else [], drop_repeats, scan)
        changed = [
            folder
            for folder, signature in dict(scan.signatures).items()
            if folder not in known or known[folder].settled_as != signature
        ]
        self._for_each(sorted(changed, reverse=True), load, scan)
        self._for_each(_relatives(scan), load, scan)
        runs = dict(scan.runs)  # an abandoned thread may yet add to it
        jobs = (job for experiment in assemble(list(runs.values())) for job in experiment.all_jobs)
        scan.jobs = dict(sorted((str(job.main.log), job) for job in jobs))
        self._for_each(
            [folder for folder, job in scan.jobs.items() if job.process not in _GOOD], read_stderr, scan
        )
        for folder in scan.unreadable.keys() & scan.jobs.keys():
            scan.jobs[folder].stderr_tail = []
            del scan.unreadable[folder]
        self._reporter.forget(("folder", it) for it in runs)
        return Scan(dict(scan.signatures), runs, scan.jobs, dict(scan.unreadable))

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
                scan.unreadable[folder] = "it does not answer"
                continue
            try:
                folders += work(folder)
            except Exception as error:  # whatever is wrong with one log, the others are still watched
                self._skip(folder, str(error) or repr(error), scan)

    def _skip(self, folder: str, reason: str, scan: Scan) -> None:
        scan.unreadable[folder] = reason
        self._reporter.warn(
            ("folder", folder), f"skipping {folder!r}: {reason}. The other jobs are still watched."
        )


def _relatives(scan: Scan) -> list[str]:
    """Return the settled logs that share a job with a loaded one, or may have gone on from one."""
    outer = {str(parent) for run in scan.runs.values() for parent in run.log.parents} & scan.signatures.keys()
    ended = {
        str(it.log.parent) for it in scan.runs.values() if is_logs_folder(it.log.parent) and not it.living
    }
    holders = {*outer, *ended, *scan.runs}
    settled = scan.signatures.keys() - scan.runs.keys() if holders else ()
    return [it for it in settled if it in outer or not holders.isdisjoint(map(str, Path(it).parents[:2]))]


class Watcher:
    """Watches absolute `folders`. `say` gets a line for each event."""

    def __init__(
        self,
        folders: Sequence[Path],
        state_file: StateFile,
        receivers: Sequence[Receiver],
        grace_sec: float,
        say: Callable[[str], None],
        slurm_age_sec: float = 0.0,
    ) -> None:
        self._folders, self._state_file, self._receivers = folders, state_file, receivers
        self._grace_sec, self._say, self._slurm_age_sec = grace_sec, say, slurm_age_sec
        self._scanner = Scanner(common_folder(folders), WarningReporter())
        self._memory = state_file.load()

    def look(self) -> bool:
        """Look once, and return whether every receiver has had all of its events."""
        memory = self._memory
        scan = self._scanner.scan(self._folders, memory.jobs)
        self._note_vanished(scan)
        events = self._news(scan)
        has_changed = self._forget_removed(scan) or bool(scan.runs or events)
        has_changed |= self._hand_over_what_is_owed()
        for event in events:
            self._say(format_line(event))
        for receiver in self._receivers if events else ():
            owed = [*memory.undelivered.get(receiver.key, ()), *events]
            memory.undelivered[receiver.key] = owed[-_MOST_UNDELIVERED:]
        if has_changed:
            self._state_file.save(memory)  # first, so that a kill during a delivery loses nothing
        delivered = [self._deliver(receiver) for receiver in self._receivers]
        return all(delivered)

    def _note_vanished(self, scan: Scan) -> None:
        """Count a folder as unreadable if all its logs have gone while one of its jobs had not ended."""
        unended = [log for log, told in self._memory.jobs.items() if not told.settled_as]
        for folder in map(str, self._folders):
            has_logs = any(_is_inside(log, folder) for log in scan.signatures)
            if not has_logs and any(_is_inside(log, folder) for log in unended):
                scan.unreadable[folder] = "its logs have gone before their jobs ended. Is it still mounted?"

    def _news(self, scan: Scan) -> list[WatchEvent]:
        memory, events = self._memory, []
        ask_scheduler(list(scan.jobs.values()), max_age_sec=self._slurm_age_sec)
        for folder in scan.runs:
            told, job = memory.jobs.setdefault(folder, JobMemory()), scan.jobs.get(folder)
            # A sub-run looks like a job if its job's own log is unreadable.
            if job is None or (job.attempt is not None and job.attempt.is_sub_run):
                told.settled_as = scan.signatures[folder]
                continue
            is_first_look = not any(_is_inside(folder, seen) for seen in memory.folders)
            events += news_of(job, told, self._grace_sec, is_first_look=is_first_look)
            told.settled_as = scan.signatures[folder] if is_settled(job, told) else ""
        for folder in scan.unreadable.keys() - set(memory.unreadable):
            if "No such file" not in scan.unreadable[folder]:  # it was removed, or is yet to be made
                message = f"It cannot be read, so it is not watched: {scan.unreadable[folder]}"
                events.append(WatchEvent(os.path.basename(folder), "unreadable", message=message, log=folder))
        memory.unreadable = sorted(scan.unreadable)
        return events

    def _hand_over_what_is_owed(self) -> bool:
        """Give new receivers what was owed to ones that are gone, as when a URL is corrected."""
        memory, keys = self._memory, [receiver.key for receiver in self._receivers]
        if keys == memory.receivers or not keys:
            return False
        new = [key for key in keys if key not in memory.receivers]
        gone = [key for key in memory.undelivered if key not in keys]
        owed = {repr(event): event for key in gone if new for event in memory.undelivered.pop(key)}
        for key in new if owed else ():
            memory.undelivered[key] = [*owed.values(), *memory.undelivered.get(key, ())]
        memory.receivers = keys
        return True

    def _forget_removed(self, scan: Scan) -> bool:
        """Keep the memory as small as the folders. Return whether it has changed."""
        memory, folders = self._memory, [str(folder) for folder in self._folders]
        new = [it for it in folders if it not in memory.folders and it not in scan.unreadable]
        memory.folders += new
        # A mount that is gone looks like an empty folder, and its jobs must not be news when it is back.
        with_jobs = [it for it in folders if any(_is_inside(log, it) for log in scan.signatures)]
        removed = [
            log
            for log in memory.jobs.keys() - scan.signatures.keys()
            if any(_is_inside(log, it) for it in with_jobs)
            and not any(_is_inside(log, it) for it in scan.unreadable)
        ]
        for log in removed:
            del memory.jobs[log]
        return bool(new or removed)

    def _deliver(self, receiver: Receiver) -> bool:
        owed = self._memory.undelivered.get(receiver.key)
        if not owed:
            return True
        if (reason := receiver.deliver(owed)) is not None:
            message = "vissl_tb: %s did not take %s (%s); trying again at the next look"
            logger.warning(message, receiver.title, counted(len(owed), "event"), reason)
            return False
        del self._memory.undelivered[receiver.key]
        self._state_file.save(self._memory)
        return True


def _is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)

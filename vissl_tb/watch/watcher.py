"""Takes one look at some folders, and tells each receiver what it has not been told."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from vissl_tb.analysis.jobs import ask_scheduler
from vissl_tb.analysis.runs import common_folder
from vissl_tb.common.reporting import WarningReporter, logger
from vissl_tb.common.text import counted
from vissl_tb.watch.delivery import Receiver, format_line
from vissl_tb.watch.events import JobMemory, StateFile, WatchEvent, is_settled, news_of
from vissl_tb.watch.scan import Scan, Scanner

_MOST_UNDELIVERED = 20_000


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

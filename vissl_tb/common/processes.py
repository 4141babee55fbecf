"""Looks at other processes on this host, through Linux's `/proc`."""

from typing import NamedTuple

_EXITING_FLAG = 0x4


class ProcessStatus(NamedTuple):
    start_ticks: int  # since the boot, so unlike a date it does not move when the clock is set
    has_ended: bool  # it is exiting, or its parent has not yet collected it
    ending_signal: int  # the signal that ended it, or 0


def process_status(pid: int) -> ProcessStatus | None:
    """Return a process's status, or None if there is no such process or no `/proc`."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # proc(5) numbers these from 3
        has_ended = fields[0] in b"ZX" or bool(int(fields[6]) & _EXITING_FLAG)
        return ProcessStatus(int(fields[19]), has_ended, int(fields[49]) & 0x7F if has_ended else 0)
    except (OSError, LookupError, ValueError):
        return None

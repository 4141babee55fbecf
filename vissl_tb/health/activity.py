"""Tells whether the training thread is still doing something, by watching it from the monitor's thread."""

import sys
import time
import traceback
from types import FrameType

_PLACES_OF_WORK = 4  # a thread that is seen in this many is not waiting in a loop


class ActivityTracker:
    """Measures for how long the training thread has shown no sign of life.

    A sign of life is a call to the hook, or a Python stack that keeps changing, as it does in an evaluation.
    """

    def __init__(self, thread_id: int) -> None:
        self.longest_gap_sec = 0.0
        self._thread_id = thread_id
        self._call_count = -1
        self._seen_at = time.monotonic()
        self._places: set[int] = set()

    @property
    def quiet_sec(self) -> float:
        return time.monotonic() - self._seen_at

    def sample(self, call_count: int) -> bool:
        """Take one sample, and return whether the thread has made a call since the last one."""
        has_called = call_count != self._call_count
        if not has_called:
            frames = () if (top := self._frame()) is None else traceback.walk_stack(top)
            self._places.add(hash(tuple((id(frame.f_code), line) for frame, line in frames)))
            if len(self._places) < _PLACES_OF_WORK:
                return False
        self.longest_gap_sec = max(self.longest_gap_sec, self.quiet_sec)
        self._call_count, self._seen_at = call_count, time.monotonic()
        self._places.clear()
        return has_called

    def skip_pause(self) -> None:
        """Forget the time since the last sign of life, because the whole process was frozen."""
        self._seen_at = time.monotonic()

    def stack(self) -> str:
        """Format the training thread's stack. It has no source lines, as their mount may be what hangs."""
        frames = [] if (top := self._frame()) is None else list(traceback.walk_stack(top))[:40]
        lines = [
            f'  File "{it.f_code.co_filename}", line {line}, in {it.f_code.co_name}' for it, line in frames
        ]
        return "\n".join(reversed(lines))

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread_id)

"""`vissl_tb.SummaryWriter`, which has the constructor of torch's writer and writes this library's log."""

import os
import socket
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from weakref import WeakValueDictionary

from vissl_tb.api.attempt import Attempt, LogTarget
from vissl_tb.api.writer import LogWriter
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.common.reporting import InputError
from vissl_tb.config.keys import refuse_url
from vissl_tb.config.options import Options
from vissl_tb.device.values import read_step

# The open attempts, by process id and folder.
_attempts: WeakValueDictionary[tuple[int, Path], Attempt] = WeakValueDictionary()


class SummaryWriter(LogWriter):
    """Replaces `torch.utils.tensorboard.SummaryWriter`. It writes to exactly `log_dir`, on any rank.

    For exact curves across a resume, give `purge_step`, and call `flush()` before saving a checkpoint.

    Args:
        log_dir: The log's folder. The default is torch's: `runs/<time>_<host><comment>`.
        comment: The end of the default folder's name.
        purge_step: The first step that this run will log. Earlier points from this step on are superseded.
        max_queue: Has no effect.
        flush_secs: Has no effect. Points reach the OS within about a second.
        filename_suffix: The end of a new event file's name.

    Raises:
        ValueError: If `log_dir` is a URL, `purge_step` is negative, or the suffix holds a folder.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        if not log_dir:
            log_dir = os.path.join("runs", f"{datetime.now():%b%d_%H-%M-%S}_{socket.gethostname()}{comment}")
        refuse_url("log_dir", log_dir)
        if os.sep in filename_suffix:
            raise ValueError(f"filename_suffix cannot hold a folder: {filename_suffix!r}")
        directory = Path(os.path.abspath(log_dir))
        start_step = None if purge_step is None else read_step(purge_step)
        super().__init__(
            Options(), LogTarget(directory, start_step, suffix=filename_suffix), owns_attempts=True
        )
        self.log_dir, self.purge_step, self.filename_suffix = log_dir, purge_step, filename_suffix
        self.max_queue, self.flush_secs = max_queue, flush_secs
        with suppress(OSError):  # programs put files of their own there; a fault is the log's to report
            directory.mkdir(parents=True, exist_ok=True)
        # Many scripts build a writer on every rank and log on one. The others must not take the log over.
        with suppress(InputError):
            if is_primary_rank():
                self._sink()

    def _open_attempt(self) -> Attempt:
        """Open an attempt, or join the one that this process has for the folder.

        Writers to one folder must share an event file, because TensorBoard follows only one.
        """
        key = (os.getpid(), self._target.directory)
        present = _attempts.get(key)
        self._is_guest = False
        if present is not None and not present.closed:
            if self._target.start_step is None:
                self._is_guest = True
                return present
            present.close()  # its writers join the new one at their next call
        attempt = _attempts[key] = super()._open_attempt()
        return attempt

"""`vissl_tb.SummaryWriter`, which has the constructor of torch's writer and writes this library's log."""

import os
import socket
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch.utils.tensorboard

from vissl_tb.api.attempt import Attempt, LogTarget, joining_lock, open_attempt_in
from vissl_tb.api.script_folders import is_redirecting, script_folder
from vissl_tb.api.writer import LogWriter
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.config.options import Options, refuse_url
from vissl_tb.device.values import read_step


class SummaryWriter(LogWriter):
    """Replaces `torch.utils.tensorboard.SummaryWriter`. It writes to exactly `log_dir`, on any rank.

    It finds out from its first points what a resume has abandoned, and needs no `flush()`.

    Args:
        log_dir: The log's folder. The default is torch's: `runs/<time>_<host><comment>`. For a URL, you get
            torch's own writer.
        comment: The end of the default folder's name.
        purge_step: The first step that this run will log. Earlier points from this step on are superseded.
            With None, it is inferred.
        max_queue: Has no effect.
        flush_secs: Has no effect. Points reach the OS within about 50 ms.
        filename_suffix: The end of a new event file's name.

    Raises:
        ValueError: If `purge_step` is negative, or the suffix holds a folder.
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
        if "://" in str(log_dir):
            self._become_stock_writer(log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
            return
        if os.sep in filename_suffix:
            raise ValueError(f"filename_suffix cannot hold a folder: {filename_suffix!r}")
        directory, folder = Path(os.path.abspath(log_dir)), None
        if is_redirecting():
            folder = script_folder(directory)
            directory = folder.key
        start_step = None if purge_step is None else read_step(purge_step)
        target = LogTarget(directory, start_step, infers_start=start_step is None, suffix=filename_suffix)
        target = replace(target, is_shared=True, script_folder=folder)
        super().__init__(Options(), target, owns_attempts=True)
        self.log_dir, self.purge_step, self.filename_suffix = log_dir, purge_step, filename_suffix
        self.max_queue, self.flush_secs = max_queue, flush_secs
        with suppress(OSError):  # programs put files of their own there; a fault is the log's to report
            os.makedirs(log_dir, exist_ok=True)
        # Many scripts build a writer on every rank and log on one. The others must not take the log over.
        with suppress(InputError):
            if is_primary_rank():
                self._sink()

    def _open_attempt(self) -> Attempt:
        """Open an attempt, or join the one that this process has for the folder."""
        with joining_lock():
            present = open_attempt_in(self._target.directory) if self._target.start_step is None else None
            self._is_guest = present is not None
            return present or super()._open_attempt()

    def _become_stock_writer(self, log_dir: Any, *arguments: Any) -> None:
        """Turn this object into torch's writer, since our log needs a mounted file system."""
        if type(self) is not SummaryWriter:  # a subclass would lose its own methods
            refuse_url("log_dir", log_dir)
        logger.warning("vissl_tb: a URL gets torch's own writer, so its curves may double back on a resume")
        self.__class__ = torch.utils.tensorboard.SummaryWriter  # type: ignore[assignment]
        torch.utils.tensorboard.SummaryWriter.__init__(self, log_dir, *arguments)

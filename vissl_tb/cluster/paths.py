"""Where a job's log goes. The answer depends on no clock, host or file."""

import os
from pathlib import Path

from vissl_tb.core.text import path_component, short_hash


def log_directory(checkpoint_dir: str, job_id: str, log_root: str | None, run_name: str | None) -> Path:
    """Both folders are absolute."""
    if log_root is None:
        root = Path(checkpoint_dir, "tb_logs")
    else:
        root = Path(
            log_root, f"{path_component(os.path.basename(checkpoint_dir))}-{short_hash(checkpoint_dir)}"
        )
    job = root / path_component(job_id)
    return job / path_component(run_name) if run_name else job


def absolute(folder: str) -> str:
    return os.path.abspath(os.path.expanduser(folder))

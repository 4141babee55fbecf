"""Where a job's log goes. The answer depends on no clock, host or file."""

import os
from pathlib import Path

from vissl_tb.config.options import Options
from vissl_tb.core.text import path_component, short_hash


def log_directory(options: Options, job_id: str) -> Path:
    checkpoints = options.checkpoint_dir
    if options.log_root is None:
        root = Path(checkpoints, "tb_logs")
    else:
        name = f"{path_component(os.path.basename(checkpoints))}-{short_hash(checkpoints)}"
        root = Path(options.log_root, name)
    job = root / path_component(job_id)
    return job / path_component(options.run_name) if options.run_name else job

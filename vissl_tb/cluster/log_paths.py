"""Where a job's log goes. The answer depends on no clock, host or file."""

import os
from pathlib import Path

from vissl_tb.common.file_names import LOGS_FOLDER
from vissl_tb.common.text import path_component, short_hash
from vissl_tb.config.options import Options


def log_directory(options: Options, job_id: str) -> Path:
    checkpoints = options.checkpoint_dir
    if options.log_root is None:
        root = Path(checkpoints, LOGS_FOLDER)
    else:
        name = f"{path_component(os.path.basename(checkpoints))}-{short_hash(checkpoints)}"
        root = Path(options.log_root, name)
    return root.joinpath(*map(path_component, filter(None, [job_id, options.branch, options.run_name])))


def parent_of_branch(options: Options) -> str:
    """Where the log that it branches off is, seen from its own folder. Empty if it is no branch."""
    if not options.branch:
        return ""
    return f"../../{path_component(options.run_name)}" if options.run_name else ".."

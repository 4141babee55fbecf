"""Works out the folder of a job's log. It depends on no clock, host or file, so every attempt agrees."""

import os
from pathlib import Path

from vissl_tb.common.file_names import LOGS_FOLDER
from vissl_tb.common.text import path_component, short_hash
from vissl_tb.config.options import Options


def log_directory(options: Options, job_id: str) -> Path:
    """Return `<checkpoint folder>/tb_logs/<job id>`, or what the options make of that."""
    checkpoints = options.checkpoint_dir
    if options.log_root is None:
        root = Path(checkpoints, LOGS_FOLDER)
    else:
        name = f"{path_component(os.path.basename(checkpoints))}-{short_hash(checkpoints)}"
        root = Path(options.log_root, name)
    return root.joinpath(*map(path_component, filter(None, [job_id, options.branch, options.run_name])))


def parent_of_branch(options: Options) -> str:
    """Return the path from a branch's folder to the log that it branches off, or "" if it is no branch."""
    if not options.branch:
        return ""
    return f"../../{path_component(options.run_name)}" if options.run_name else ".."

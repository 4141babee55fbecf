"""Gets our code into a program that does not import it, for `vissl-tb run`, `launch` and `drill`.

The program gets `boot/` on its `PYTHONPATH`, so Python runs the `sitecustomize.py` there in each of its
processes. Variables tell that file what to do.
"""

import os
from pathlib import Path

# `boot/sitecustomize.py` spells these two out, since it may import nothing.
SWAP_VARIABLE = "VISSL_TB_RUN"
SIGNAL_VARIABLE = "VISSL_TB_INJECTED_SIGNAL"
CHECKPOINT_DIR_VARIABLE = "VISSL_TB_RUN_CHECKPOINT_DIR"


def boot_variables() -> dict[str, str]:
    """Return the `PYTHONPATH` that makes Python run our `sitecustomize.py`."""
    boot = str(Path(__file__).with_name("boot"))
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return {"PYTHONPATH": os.pathsep.join([boot, *(folder for folder in folders if folder != boot)])}


def swap_variables(checkpoint_dir: Path | None) -> dict[str, str]:
    """Return the variables that make torch's and tensorboardX's writers write through our log."""
    folder = "" if checkpoint_dir is None else os.path.abspath(checkpoint_dir)
    return {**boot_variables(), SWAP_VARIABLE: "1", CHECKPOINT_DIR_VARIABLE: folder}

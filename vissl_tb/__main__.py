"""Starts the `vissl-tb` command, which is also `python -m vissl_tb`."""

import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:  # the `PYTHONPATH` is the script's, and may have a `click` of its own
        scripts = {os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
        sys.path.sort(key=lambda folder: os.path.abspath(folder) in scripts)
    from vissl_tb import cli

    cli.main(prog_name="vissl-tb")


if __name__ == "__main__":
    main()

"""The command `vissl-tb run`, which gives an unchanged script exact curves."""

import errno
import os
import shutil
from pathlib import Path

import click
import psutil

from vissl_tb.cluster.signals import restore_default_dispositions
from vissl_tb.common.text import printable
from vissl_tb.injection import swap_variables


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--checkpoint-dir",
    metavar="DIR",
    help="Write the event files to DIR/tb_logs/<job id>, whichever folder the script names.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(checkpoint_dir: str | None, command: tuple[str, ...]) -> None:
    """Run an unchanged script so that its TensorBoard curves survive preemption.

    In every Python process of COMMAND, torch's and tensorboardX's SummaryWriter write through our log.
    Signals and the exit code are the command's own.

    \b
    Example:
      srun vissl-tb run --checkpoint-dir ckpt -- python train.py
    """
    folder = checkpoint_dir
    if folder is not None and (not folder or "://" in folder or os.path.isfile(folder)):
        problem = f"{folder!r} is not a folder on a mounted file system"
        raise click.BadParameter(problem, param_hint="--checkpoint-dir")
    variables = swap_variables(None if folder is None else Path(folder).expanduser())
    restore_default_dispositions()
    try:
        _become(command, {**_environment_at_start(), **variables})
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        hint = f"; write `-- python {command[0]}`" if command[0].endswith(".py") else ""
        click.echo(printable(f"Error: cannot run {command[0]!r}: {reason}{hint}"), err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None  # as a shell does


def _environment_at_start() -> dict[str, str]:
    """Return the environment without the `LC_CTYPE` that Python sets in the C locale."""
    at_start = psutil.Process().environ()
    others = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    return others | {name: at_start[name] for name in at_start.keys() & {"LC_CTYPE"}}


def _become(command: tuple[str, ...], environment: dict[str, str]) -> None:
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC or command[0].endswith(".py"):
            raise
        # A script with no `#!` line. Shells and `env` run it so.
        os.execve("/bin/sh", ["sh", shutil.which(command[0]) or command[0], *command[1:]], environment)

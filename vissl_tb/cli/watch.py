"""The command `vissl-tb watch`, which tells people when a job needs them."""

import os
import time
from pathlib import Path
from typing import NoReturn

import click

from vissl_tb.cli.common import check_output
from vissl_tb.cluster.slurm import REFRESH_SEC
from vissl_tb.common.secrets import masked
from vissl_tb.watch.delivery import NOTIFY_VARIABLE, Receiver, receivers_of
from vissl_tb.watch.events import StateFile, WatchEvent, default_state_path
from vissl_tb.watch.watcher import Watcher


@click.command()
@click.argument("folders", type=click.Path(file_okay=False, path_type=Path), nargs=-1)
@click.option(
    "--notify",
    "urls",
    multiple=True,
    metavar="URL",
    help=f"An apprise URL. The default is ${NOTIFY_VARIABLE}.",
)
@click.option(
    "--notify-file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A file of such URLs."
)
@click.option("--test", is_flag=True, help="Send a message now, and say why if that fails.")
@click.option("--command", metavar="CMD", help="Run this with the events on stdin, one JSON object a line.")
@click.option(
    "--every",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=60,
    show_default=True,
    help="Seconds between looks.",
)
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=120,
    show_default=True,
    help="Seconds for a killed job to come back.",
)
@click.option("--once", is_flag=True, help="Look once, as from cron. Exits with 1 if a delivery fails.")
@click.option(
    "--state", type=click.Path(dir_okay=False, path_type=Path), help="The file that remembers what was told."
)
def watch(
    folders: tuple[Path, ...],
    urls: tuple[str, ...],
    notify_file: Path | None,
    test: bool,
    command: str | None,
    every: float,
    grace: float,
    once: bool,
    state: Path | None,
) -> None:
    """Watch the jobs under FOLDERS, and send a message when one needs you or has finished.

    \b
    Example:
      vissl-tb watch checkpoints --notify ntfy://my-topic
    """
    receivers = receivers_of(urls, notify_file, command)
    if test:
        _send_test_message(receivers)
        return
    if not folders:
        raise click.MissingParameter(param_hint="FOLDERS", param_type="argument")
    absolute = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    if not any(os.path.lexists(folder) for folder in absolute):  # one that is missing may yet be made
        raise click.BadParameter(f"there is no folder {str(folders[0])!r}", param_hint="FOLDERS")
    if state is not None and state.exists():
        check_output(state)
    state_file = StateFile(state or default_state_path(absolute))
    with state_file.locked():
        watcher = Watcher(absolute, state_file, receivers, grace, click.echo, slurm_age_sec=REFRESH_SEC / 2)
        if not once:
            _keep_looking(watcher, every, receivers)
        if not watcher.look():
            raise SystemExit(1)


def _keep_looking(watcher: Watcher, every_sec: float, receivers: list[Receiver]) -> NoReturn:
    """Look until the process is ended. An error is told first, or the silence would mean that all is well."""
    try:
        while True:
            watcher.look()
            time.sleep(every_sec)
    except Exception as error:
        message = masked(f"The watcher has failed, and no job is watched any more: {error!r}")
        for receiver in receivers:
            receiver.deliver([WatchEvent("vissl-tb", "failed", message=message, log=os.getcwd())])
        raise


def _send_test_message(receivers: list[Receiver]) -> None:
    if not receivers:
        raise click.UsageError("--test needs --notify, --notify-file or --command")
    event = WatchEvent("vissl-tb", "test", message="The watcher can reach you here.", log=os.getcwd())
    reasons = {receiver.title: receiver.deliver([event]) for receiver in receivers}
    for title, reason in reasons.items():
        click.echo(f"Sent to {title}" if reason is None else f"Could not send to {title}: {reason}")
    if any(reasons.values()):
        raise SystemExit(1)

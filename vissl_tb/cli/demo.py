"""`vissl-tb demo`"""

import importlib.util
import itertools
import shlex
import signal
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import click
from rich.progress import MofNCompleteColumn, Progress

from vissl_tb.analysis.curves import find_logs, read_scalars
from vissl_tb.cli.common import BadInput, run_locally
from vissl_tb.cli.runs import describe
from vissl_tb.cluster.task import EntryPoint
from vissl_tb.config import load_config
from vissl_tb.drill.interruption import Interrupted
from vissl_tb.log.storage.index import load_index


@click.command()
def demo() -> None:
    """Train a small convnet on 2 ranks, interrupt it once, and resume it. Writes under ./runs/."""
    if importlib.util.find_spec("sklearn") is None:
        raise BadInput("the demo needs scikit-learn: install vissl-tb with its `demo` extra")
    folder = _new_folder()
    cfg = load_config(str(files("vissl_tb.demo") / "demo_local.yaml"), [f"CHECKPOINT.DIR={folder}"])
    step = cfg.DEMO.STEPS // 2 + cfg.DEMO.CHECKPOINT_EVERY // 3
    click.echo(f"Training on 2 ranks. At step {step} the job gets a time-limit warning, and is requeued.")
    function = Interrupted(EntryPoint(cfg.ENTRYPOINT), step, signal.SIGUSR2, folder.resolve() / "interrupted")
    with Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn()) as progress:
        bar = progress.add_task("Starting", total=cfg.DEMO.STEPS)

        def show() -> None:
            with suppress(OSError, IndexError):
                ledger = load_index(find_logs(folder)[0]).ledger
                stopped = ledger.attempts[-1].ended == "signalled"
                state = "Requeued" if stopped else f"Attempt {len(ledger.attempts)}"
                progress.update(bar, completed=(ledger.end or 0) + 1, description=state)

        _, failure = run_locally(function, cfg, lambda job: show)
    if failure is not None:
        raise click.ClickException(f"the demo failed: {failure}")
    (log,) = find_logs(folder)
    summary = describe(log, folder)
    click.echo(f"Test accuracy: {read_scalars(log)['Testing/accuracy'][-1][1]:.1%}")
    click.echo(f"Attempts: {len(summary['attempts'])}, steps redone: {summary['steps_redone']}")
    click.echo(f"Predictions: {folder / 'predictions.csv'}")
    click.echo(f"See the curves: tensorboard --logdir {shlex.quote(str(folder))}")


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            Path("runs", f"demo-{number}").mkdir()
            break
    return Path("runs", f"demo-{number}")

"""`vissl-tb drill`"""

import signal

import click

from vissl_tb.cli.common import ignore_option, rtol_option
from vissl_tb.drill.procedure import Drill, DrillFailure
from vissl_tb.drill.subjects import ConfiguredJob


@click.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--kills", type=click.IntRange(min=1), default=2, show_default=True)
@click.option(
    "--signal",
    "signal_name",
    type=click.Choice(["KILL", "TERM"], case_sensitive=False),
    default="KILL",
    help="KILL (the default), or the TERM that a preemption begins with.",
)
@click.option("--seed", default=0, show_default=True, help="Chooses the steps at which to kill.")
@rtol_option
@ignore_option
def drill(
    config: str,
    overrides: tuple[str, ...],
    kills: int,
    signal_name: str,
    seed: int,
    rtol: float,
    ignore: tuple[str, ...],
) -> None:
    """Prove that the config's ENTRYPOINT resumes exactly: run it unbroken and with kills, and compare."""
    number = signal.Signals[f"SIG{signal_name.upper()}"]
    plan = Drill(ConfiguredJob(config, overrides), click.echo, kills, number, seed, rtol, ignore)
    try:
        click.echo(plan.run())
    except DrillFailure as failure:
        raise click.ClickException(str(failure)) from None
    finally:
        if plan.scratch.exists():
            click.echo(f"The runs are kept in {plan.scratch}", err=True)

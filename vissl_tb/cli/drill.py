"""The command `vissl-tb drill`, which kills a job to test whether it resumes exactly."""

import signal

import click

from vissl_tb.cli.common import ignore_option, rtol_option
from vissl_tb.cluster.signals import treat_term_as_ctrl_c
from vissl_tb.drill.procedure import Command, ConfiguredJob, Drill, DrillFailure


class _WithCommand(click.Command):
    """A command that remembers whether its arguments had a `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["has_command"] = "--" in args  # click drops it
        return super().parse_args(ctx, args)


@click.command(cls=_WithCommand)
@click.argument("words", nargs=-1, required=True, metavar="CONFIG [KEY=VALUE]... | -- COMMAND...")
@click.option(
    "--kills", type=click.IntRange(min=1), default=2, show_default=True, help="How often to kill it."
)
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
    words: tuple[str, ...],
    kills: int,
    signal_name: str,
    seed: int,
    rtol: float,
    ignore: tuple[str, ...],
) -> None:
    """Prove that a job resumes exactly: run it unbroken and with kills, and compare.

    The job is a config's ENTRYPOINT, or any COMMAND in which {dir} stands for its checkpoint folder.

    \b
    Examples:
      vissl-tb drill -- python train.py --output {dir}
      vissl-tb drill train.yaml --kills 3
    """
    is_command = click.get_current_context().meta["has_command"] and not words[0].endswith((".yaml", ".yml"))
    target = Command(words) if is_command else ConfiguredJob(words[0], words[1:])
    treat_term_as_ctrl_c()
    number = signal.Signals[f"SIG{signal_name.upper()}"]
    plan = Drill(target, click.echo, kills, number, seed, rtol, ignore)
    try:
        click.echo(plan.run())
    except DrillFailure as failure:
        raise click.ClickException(str(failure)) from None
    finally:
        if plan.scratch.exists():
            click.echo(f"The runs are kept in {plan.scratch}", err=True)

"""The `vissl-tb` command. Exit codes: 0 fine, 1 the job failed or runs differ, 2 bad usage or config."""

import errno
from importlib import import_module
from typing import Any

import click

from vissl_tb.common.reporting import InputError

# Each command is the function of its name in the module of its name, which is imported only when it is used.
_GROUPS = {
    "Train": ["run", "launch"],
    "See how jobs are doing": ["runs", "why", "watch", "plot", "report"],
    "Get the numbers out": ["export", "diff", "compact"],
    "Try it, and check a setup": ["demo", "drill", "env"],
}


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _GROUPS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _GROUPS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(name, it.get_short_help_str(100)) for name, it in commands.items() if it]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, OSError) as error:  # a config, a variable or a path: the message names it
            if getattr(error, "errno", None) == errno.EPIPE:
                raise  # as under `| head`, which click ends quietly
            raise _BadInput(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(package_name="vissl-tb")
def main() -> None:
    """TensorBoard logging for PyTorch jobs that get preempted.

    \b
    Examples:
      srun vissl-tb run --checkpoint-dir ckpt -- python train.py
      vissl-tb runs ckpt
    """

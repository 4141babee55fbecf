"""The `vissl-tb` command. Exit codes: 0 fine, 1 the job failed or runs differ, 2 bad usage or config."""

import errno
from typing import Any

import click

from vissl_tb.cli.compact import compact
from vissl_tb.cli.demo import demo
from vissl_tb.cli.diff import diff
from vissl_tb.cli.drill import drill
from vissl_tb.cli.env import env
from vissl_tb.cli.export import export
from vissl_tb.cli.launch import launch
from vissl_tb.cli.runs import runs
from vissl_tb.cli.why import why
from vissl_tb.common.reporting import InputError


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, OSError) as error:  # a config, a variable or a path: the message names it
            if getattr(error, "errno", None) == errno.EPIPE:
                raise  # as under `| head`, which click ends quietly
            raise _BadInput(str(error)) from None


@click.group(cls=_Commands, commands=[demo, launch, drill, env, runs, why, export, compact, diff])
@click.version_option(package_name="vissl-tb")
def main() -> None:
    """TensorBoard logging for PyTorch jobs that get preempted."""

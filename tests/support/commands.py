"""Commands, run in this process."""

import inspect

from click.testing import CliRunner

from vissl_tb.cli import main


def command(*arguments, code=0):
    apart = (
        {"mix_stderr": False} if "mix_stderr" in inspect.signature(CliRunner).parameters else {}
    )  # click 8.1
    result = CliRunner(**apart).invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if code != 2 else result.stderr

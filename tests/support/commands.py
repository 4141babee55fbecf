"""Commands, run in this process."""

from click.testing import CliRunner

from vissl_tb.cli import main


def command(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if code != 2 else result.output

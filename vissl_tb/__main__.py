"""Lets `python -m vissl_tb` run the `vissl-tb` command."""

from vissl_tb.cli import main

main(prog_name="vissl-tb")

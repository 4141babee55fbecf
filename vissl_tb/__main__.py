from vissl_tb.cli import main

main(prog_name="vissl-tb")

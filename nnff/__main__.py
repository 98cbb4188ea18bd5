from nnff.cli.main import run

run()

"""The entry point: parsing, dispatch to a command, and the exit status."""

import argparse
import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from nnff.cli.commands import COMMAND_NAMES
from nnff.errors import DivergenceError, InputError, RankError

GC_ALLOCATION_THRESHOLD = 200_000
SIGNAL_STATUS_OFFSET = 128  # a shell reports death by signal N as 128 + N


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="nnff", description="Train and run neural-network force fields."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMAND_NAMES:
        module = import_module(f"nnff.cli.commands.{name}")
        subparser = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command in this process, and return its exit status."""
    start_time = time.monotonic()
    arguments = build_parser().parse_args(argv)
    arguments.start_time = start_time
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.run_command(arguments) or 0
    except (InputError, DivergenceError, RankError) as error:
        print(f"nnff: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return SIGNAL_STATUS_OFFSET + signal.SIGINT


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from tqdm import tqdm

    tqdm.write(f"Warning: {message}", sys.stderr)  # above any progress bar


def run() -> NoReturn:
    """Configure the process, run `main` and exit. Installed scripts name this."""
    # Large arrays are allocated many times a second, which is slow with small pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch creates a million objects, which each collection would scan.
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    for stream in sys.stdout, sys.stderr:  # a console's encoding may have no Å
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    # As an exception, SIGTERM removes temporary files and locks on its way out.
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(SIGNAL_STATUS_OFFSET + number)
    )
    try:
        try:
            sys.exit(main())
        finally:
            gc.freeze()  # or the exit would scan them once more
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(SIGNAL_STATUS_OFFSET + signal.SIGPIPE)

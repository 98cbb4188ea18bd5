"""Atomic file writes: a crash or a full disk never leaves a partial file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnff.errors import InputError

PathLike = str | os.PathLike[str]

TEMPORARY_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is complete.

    The temporary name ends with the final one, for writers that go by the suffix. A
    symbolic link is written through.
    """
    target = Path(os.path.realpath(path))
    unique_id = f"{os.getpid()}-{secrets.token_hex(3)}"
    temporary_path = target.with_name(
        f"{TEMPORARY_PREFIX}{unique_id}-{Path(path).name}"
    )
    with translate_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise InputError(
            f"{path}: cannot be written ({reason}). Choose a writable path with enough "
            "free space. An existing file of that name is unchanged."
        ) from error

"""The one policy for output paths: no command destroys a file unasked.

An existing file is replaced only if it is empty, if the same command wrote it and it
has not changed since, or with `overwrite`. An input of the command is never replaced.

A command recognizes its output by a receipt beside it, `.NAME.nnff`, which holds the
command's name and the file's SHA-256. The content alone cannot tell: frames that
`select` wrote look the same after the user has labelled them in place.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nnff.errors import InputError
from nnff.storage.files import PathLike, translate_write_errors, write_atomically


@contextmanager
def protect_output(
    path: PathLike | None,
    command: str,
    *,
    inputs: Iterable[object] = (),
    overwrite: bool = False,
) -> Iterator[None]:
    """Check `path` before the body computes and writes it, then write its receipt.

    `inputs` are the command's other arguments, of which paths and lists of paths count.
    With `path=None` the command has no such output, and nothing is done.
    """
    if path is not None:
        check_output(path, command, inputs=inputs, overwrite=overwrite)
    yield
    if path is not None and Path(path).is_file():
        with write_atomically(_get_receipt_path(path)) as temporary_path:
            temporary_path.write_bytes(_compute_receipt(path, command))


def check_output(
    path: PathLike,
    command: str,
    *,
    inputs: Iterable[object] = (),
    overwrite: bool = False,
) -> None:
    """Raise `InputError` unless `command` can and may write `path`."""
    check_writable(path)
    if is_among(path, inputs):
        raise InputError(f"{path}: is also an input. Choose another output name.")
    if not (overwrite or is_vacant(path) or _has_receipt(path, command)):
        raise InputError(
            f"{path}: exists, and is not an unchanged output of nnff {command}. Choose "
            "another name, or replace it with --overwrite (overwrite=True in Python)."
        )


def check_writable(path: PathLike) -> None:
    """Raise `InputError` now if a file could not be created at `path` later."""
    with translate_write_errors(path):
        target = Path(os.path.realpath(path))
        if Path(path).exists() and not Path(path).is_file():
            raise InputError(f"{path}: is a directory or a device. Give a file name.")
        directory = next(parent for parent in target.parents if parent.exists())
        tempfile.TemporaryFile(dir=directory).close()


def is_vacant(path: PathLike) -> bool:
    """Return whether `path` holds no data: it is absent or an empty file."""
    return not Path(path).exists() or Path(path).stat().st_size == 0


def is_among(path: PathLike, inputs: Iterable[object]) -> bool:
    """Return whether `path` is one of the files in `inputs`, under any name or link."""
    if not Path(path).exists():
        return False
    for source in inputs:
        if isinstance(source, list | tuple):
            if is_among(path, source):
                return True
        elif (
            isinstance(source, str | os.PathLike)
            and Path(source).exists()
            and Path(source).samefile(path)
        ):
            return True
    return False


def _has_receipt(path: PathLike, command: str) -> bool:
    receipt_path = _get_receipt_path(path)
    if not receipt_path.is_file():
        return False
    with translate_write_errors(path):
        return receipt_path.read_bytes() == _compute_receipt(path, command)


def _get_receipt_path(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    return target.with_name(f".{target.name}.nnff")


def _compute_receipt(path: PathLike, command: str) -> bytes:
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"nnff {command} sha256:{digest}\n".encode()

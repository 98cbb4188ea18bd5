"""Replacing several files of a directory together. The caller holds its lock.

The new files are first complete under other names. Writing a journal of the renames
commits them: after a crash, `complete_transaction` performs those that remain.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from nnff.errors import InputError
from nnff.storage.files import translate_write_errors, write_atomically

JOURNAL_NAME = ".nnff-journal"


def replace_files(directory: Path, sources: Mapping[Path, Path | None]) -> None:
    """Move each source to its key, or delete the key if its source is None.

    All paths lie within `directory`.
    """
    journal = [
        [path and str(path.relative_to(directory)) for path in (target, source)]
        for target, source in sources.items()
    ]
    try:
        with write_atomically(directory / JOURNAL_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(journal))
    finally:
        complete_transaction(directory)


def complete_transaction(directory: Path) -> None:
    """Perform the renames of the journal in `directory`, if there is one."""
    journal_path = directory / JOURNAL_NAME
    if not journal_path.exists():
        return
    with translate_write_errors(directory):
        for target, source in json.loads(journal_path.read_text()):
            for name in filter(None, (target, source)):
                parent = (directory / name).parent
                if not parent.resolve().is_relative_to(directory.resolve()):
                    raise InputError(
                        f"{journal_path}: names {name}, outside its directory. "
                        "Delete it."
                    )
            if source is None:
                (directory / target).unlink(missing_ok=True)
            elif (directory / source).exists():
                (directory / source).replace(directory / target)
        journal_path.unlink()

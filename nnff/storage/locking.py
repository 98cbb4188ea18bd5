"""Exclusive use of an output directory, on file systems with or without locks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import SoftFileLease, Timeout

from nnff.errors import InputError
from nnff.storage.files import translate_write_errors

LOCK_NAME = ".nnff-lock"
# The holder renews its lease from a thread. That of a dead process is taken over at
# once on the same host, and on another after it has not been renewed for this long.
LEASE_SECONDS = 5.0


class DirectoryLock:
    """A marker file in the directory. It needs exclusive creation, but no `flock`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lease = SoftFileLease(
            directory / LOCK_NAME,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / 5,
            thread_local=False,
        )

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Create the directory and lock it. If it stays empty, it is removed again."""
        with translate_write_errors(self._directory):
            path = Path(os.path.realpath(self._directory))
            created = [part for part in (path, *path.parents) if not part.exists()]
            path.mkdir(parents=True, exist_ok=True)
            timeout = 0 if _is_suspended(self._lease.pid) else 1.2 * LEASE_SECONDS
            try:
                self._lease.acquire(timeout=timeout)
            except Timeout:
                raise InputError(
                    f"{self._directory}: in use by another nnff command (process "
                    f"{self._lease.pid}). Wait for it to end, or choose another --out."
                ) from None
        try:
            yield
        finally:
            self._lease.release()
            with suppress(OSError):
                for part in created:
                    part.rmdir()

    def check_held(self) -> None:
        """Call before each write: another host takes over a lease not renewed."""
        owner = self._lease.owner
        if owner is None or owner.token != self._lease.token:
            raise InputError(
                f"{self._directory}: its lock was deleted, or taken over by another "
                "nnff command while this one was suspended. This command stops without "
                "writing there."
            )


def _is_suspended(process_id: int | None) -> bool:
    """A holder that Ctrl-Z has stopped renews nothing, but keeps its lock."""
    with suppress(psutil.Error):
        if process_id is not None:
            return psutil.Process(process_id).status() == psutil.STATUS_STOPPED
    return False

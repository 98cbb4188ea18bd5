"""The lock of an output directory, held by another process."""

import os
import signal
import subprocess
import sys

import pytest

from nnff.errors import InputError
from nnff.storage import locking
from nnff.storage.locking import DirectoryLock

LEASE_SECONDS = 0.5
HOLDER_SCRIPT = f"""
import pathlib, sys
from nnff.storage import locking
locking.LEASE_SECONDS = {LEASE_SECONDS}
with locking.DirectoryLock(pathlib.Path(sys.argv[1])).hold():
    print(flush=True)
    input()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)
    command = [sys.executable, "-c", HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_suspended_holder_keeps_the_lock(holder, tmp_path):
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)

    with (
        pytest.raises(InputError, match=f"in use.*process {holder.pid}"),
        DirectoryLock(tmp_path).hold(),
    ):
        pass


@pytest.mark.parametrize("is_on_this_host", [True, False])
def test_lock_of_a_killed_holder_is_taken_over(holder, tmp_path, is_on_this_host):
    holder.kill()
    holder.wait()
    if not is_on_this_host:
        marker = tmp_path / locking.LOCK_NAME
        text = marker.read_text()
        assert "host=" in text
        marker.write_text(text.replace("host=", "host=other-"))

    lock = DirectoryLock(tmp_path)
    with lock.hold():
        lock.check_held()

    assert not list(tmp_path.iterdir())


def test_directories_that_stay_empty_are_removed(tmp_path):
    with DirectoryLock(tmp_path / "a/b").hold():
        assert (tmp_path / "a/b").is_dir()

    assert tmp_path.is_dir() and not list(tmp_path.iterdir())

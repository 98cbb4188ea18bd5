"""Which existing files a command may replace."""

import os

import pytest

from nnff.errors import InputError
from nnff.storage.files import write_atomically
from nnff.storage.outputs import protect_output


def write_output(path, text, command="select", **options):
    with protect_output(path, command, **options), write_atomically(path) as temporary:
        temporary.write_text(text)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "frames.xyz"


def test_command_replaces_its_own_output(path):
    write_output(path, "first")
    write_output(path, "second")

    assert path.read_text() == "second"


def test_empty_file_is_replaced(path):
    path.touch()
    write_output(path, "first")

    assert path.read_text() == "first"


@pytest.mark.parametrize("origin", ["user", "other command", "edited in place"])
def test_other_file_is_replaced_only_with_overwrite(path, origin):
    if origin == "other command":
        write_output(path, "label", command="convert")
    else:
        if origin == "edited in place":
            write_output(path, "first")  # of the same length as the edit
        path.write_text("label")

    with pytest.raises(InputError, match=r"frames\.xyz: exists.*--overwrite"):
        write_output(path, "second")
    assert path.read_text() == "label"

    write_output(path, "second", overwrite=True)
    assert path.read_text() == "second"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_input_is_never_replaced(path, link):
    write_output(path, "first")
    link(path, path.with_name("alias.xyz"))
    inputs = [object(), ["missing.xyz", path.with_name("alias.xyz")]]

    with pytest.raises(InputError, match="also an input"):
        write_output(path, "second", inputs=inputs, overwrite=True)


def test_symbolic_link_is_written_through(path):
    alias = path.with_name("alias.xyz")
    alias.symlink_to(path)

    write_output(alias, "first")
    write_output(path, "second")

    assert alias.is_symlink() and alias.read_text() == "second"


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a directory"), ("frames.xyz/a", "cannot be written")],
)
def test_unwritable_path_is_refused_before_the_work(path, name, message):
    path.write_text("label")

    with (
        pytest.raises(InputError, match=message),
        protect_output(path.parent / name, "select", overwrite=True),
    ):
        pytest.fail("the body ran")


def test_failed_command_keeps_its_earlier_output_replaceable(path):
    write_output(path, "first")
    names = sorted(path.parent.iterdir())

    with (
        pytest.raises(KeyboardInterrupt),
        protect_output(path, "select"),
        write_atomically(path) as temporary_path,
    ):
        temporary_path.write_text("half")
        raise KeyboardInterrupt

    assert path.read_text() == "first" and sorted(path.parent.iterdir()) == names
    write_output(path, "second")

import shutil
from pathlib import Path

import pytest

from nnff.data.options import ReadOptions
from nnff.data.reading import read_frames


@pytest.fixture
def samples(tmp_path):
    """A copy of the sample files, which a test may edit."""
    return shutil.copytree(Path(__file__).parent / "samples", tmp_path / "samples")


@pytest.fixture
def read_edited(samples):
    """Read a sample in which each key of `replacements` is replaced by its value."""

    def read_edited(name, replacements, **options):
        text = (samples / name).read_text()
        for old, new in replacements.items():
            assert old in text
            text = text.replace(old, new)
        (samples / name).write_text(text)
        return read_frames(samples / name, ReadOptions(**options))

    return read_edited

"""The layout of stored files changes only with a new version and a migration.

`format_snapshot.json` lists every stored path with its type. To write it again:

    python -m tests.serialization.test_format_snapshot

Do so only together with a migration, and with a new `FORMAT_VERSION` if the version in
the snapshot has been released.
"""

import json
import re
import tempfile
from pathlib import Path

import h5py
import pytest

import nnff
from nnff.data.reading import read_frames
from nnff.data.writing import write_frames
from nnff.serialization.migrations import MIGRATIONS, read_container
from nnff.storage.container import FORMAT_VERSION, Array
from tests.samples import SMALL_SETTINGS

SNAPSHOT_PATH = Path(__file__).with_name("format_snapshot.json")
VERSION_1 = Path(__file__).with_name("version_1")
CHECKPOINTS = json.loads((VERSION_1 / "expected.json").read_text())["checkpoints"]
# Reports, to which keys may be added freely. So may settings.
FREE_FORM_KEYS = {"record", "history"}


def describe_tree(tree, prefix=""):
    """Return {path: type}. Numbered siblings, such as blocks, share the path `N`."""
    layout = {}
    for key, value in tree.items():
        path = prefix + re.sub(r"^\d+$", "N", key)
        if key in FREE_FORM_KEYS or "settings" in key:
            layout[path] = "free form"
        elif isinstance(value, dict):
            layout |= describe_tree(value, f"{path}/")
        elif isinstance(value, Array):
            layout[path] = f"array of {value.dtype.kind}, ndim {value.ndim}"
        elif isinstance(value, int | float) and not isinstance(value, bool):
            layout[path] = "number"
        else:
            layout[path] = "null" if value is None else type(value).__name__
    return layout


def describe_data_set(path):
    with h5py.File(path) as file:
        layout = {f"@{name}": "attribute" for name in file.attrs}
        return layout | {
            name: f"array of {table.dtype.str}, row shape {table.shape[1:]}"
            for name, table in file.items()
        }


def describe_current_format(directory):
    """Write a file of each type, for each model and optimizer, and describe them."""
    layouts = {}
    names = "ekf-blocks", "ekf-init", "rlekf", "bpm", "adam"
    runs = {name: CHECKPOINTS[name]["options"] for name in names}
    for name, options in (runs | {"two-layer": SMALL_SETTINGS["two_layer"]}).items():
        options = options | {"epochs": 1, "batch_size": 7}
        data = VERSION_1 / options.pop("data", "train.xyz")
        if "init" in options:
            options["init"] = VERSION_1 / options["init"]
        nnff.train(data, out=directory / name, **options)
        for path in sorted((directory / name).glob("*.h5")):
            file_type = path.name.split(".")[-2]
            tree = read_container(path, file_type)
            layouts[f"{name} {file_type}"] = describe_tree(tree)
    write_frames(read_frames(VERSION_1 / "train.xyz"), directory / "frames.h5")
    layouts["frames"] = describe_data_set(directory / "frames.h5")

    # Most paths are the same for all runs, so each is listed once for its file type.
    entries = {}
    for name, layout in layouts.items():
        entries.setdefault(name.split()[-1], set()).update(
            f"{path}: {description}" for path, description in layout.items()
        )
    return {"version": FORMAT_VERSION} | {k: sorted(v) for k, v in entries.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("empty_plots")
def test_stored_layout_matches_snapshot(tmp_path):
    assert describe_current_format(tmp_path) == json.loads(SNAPSHOT_PATH.read_text()), (
        "The stored format changed. See this module's docstring."
    )


def test_every_earlier_version_has_migrations_and_fixtures():
    for version in range(1, FORMAT_VERSION):
        assert MIGRATIONS[version].keys() == {"model", "covariance", "checkpoint"}
        assert Path(__file__).with_name(f"version_{version}").is_dir()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        snapshot = describe_current_format(Path(temporary_directory))
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=1) + "\n")

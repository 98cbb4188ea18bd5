"""The mlearn downloader, against a local server laid out like the source."""

import gzip
import json
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import ase.io
import pytest
from numpy.testing import assert_allclose

from datasets import download

RECORD = {
    "element": "Cu",
    "group": "Elastic",
    "description": "one atom",
    "structure": {
        "lattice": {"matrix": [[3, 0, 0], [0, 3, 0], [0, 0, 3]]},
        "sites": [{"species": [{"element": "Cu"}], "xyz": [0, 0, 0]}],
    },
    "outputs": {
        "energy": -4.0,
        "forces": [[0, 0, 0]],
        "virial_stress": [1, 2, 3, 4, 5, 6],
    },
}


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        """Suppress the request log, so that stderr has only the downloader's text."""


@pytest.fixture
def server_root(tmp_path):
    """The directory that the server exposes."""
    root = tmp_path / "server_root"
    for element in download.MLEARN["frames"]:
        (root / "data" / element).mkdir(parents=True)
    (root / "LICENSE").write_text("The source's terms.")
    return root


@pytest.fixture
def run_download(server_root, tmp_path, monkeypatch):
    """A function that downloads elements into `tmp_path` and returns the status."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(QuietHandler, directory=server_root)
    ) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        flags = [str(tmp_path), "--base-url", f"http://127.0.0.1:{server.server_port}/"]
        yield lambda *elements: download.main([*flags, "--elements", *elements])
        server.shutdown()


@pytest.mark.parametrize(
    ("element", "splits"),
    [("Si", ["train", "test"]), ("Mo", ["test"]), ("Li", ["test"])],
)
def test_original_files_convert_to_reference_frames(
    shared, server_root, run_download, tmp_path, capsys, element, splits
):
    for compressed_path in (shared / "data/upstream").glob(
        f"mlearn-{element}-*.json.gz"
    ):
        name = compressed_path.stem.split("-")[-1]
        (server_root / "data" / element / name).write_bytes(
            gzip.decompress(compressed_path.read_bytes())
        )

    status = run_download(element)

    assert (status == 0) == (len(splits) == 2)
    assert "warning" not in capsys.readouterr().err
    for split in splits:
        name = f"mlearn-{element.lower()}/{split}.xyz.gz"
        actual_frames = ase.io.read(tmp_path / name, ":")
        expected_frames = ase.io.read(shared / "data" / name, ":")
        for atoms, expected in zip(actual_frames, expected_frames, strict=True):
            assert atoms == expected
            assert atoms.info == expected.info
            for label in ("energy", "forces", "stress"):
                # 1e-7 allows for another edition of the physical constants.
                assert_allclose(
                    atoms.calc.results[label], expected.calc.results[label], rtol=1e-7
                )


@pytest.mark.parametrize(
    ("element", "group", "expected"),
    [
        ("Cu", "Elastic", [1, 2, 3, 6, 5, 4]),
        ("Si", "Vacancy", [1, 2, 3, 6, 5, 4]),
        ("Si", "Elastic", [1, 2, 3, 5, 6, 4]),
        ("Li", "Vacancy", [1, 2, 3, 5, 6, 4]),
    ],
)
def test_convert_stress_changes_units_sign_and_order(element, group, expected):
    stress = download.convert_stress(RECORD | {"element": element, "group": group})

    assert_allclose(stress * -1602.1766, expected, rtol=1e-6)  # kbar in 1 eV/Å³


def test_missing_file_is_reported_and_others_are_downloaded(
    server_root, run_download, tmp_path, capsys
):
    (server_root / "data/Cu/test.json").write_text(json.dumps([RECORD]))

    assert run_download("Cu") == 1

    output_directory, stderr = tmp_path / "mlearn-cu", capsys.readouterr().err
    assert "data/Cu/training.json: cannot be fetched (HTTP Error 404" in stderr
    assert "has 1 frames, but the catalogue has 31" in stderr
    assert not (output_directory / "train.xyz.gz").exists()
    assert ase.io.read(output_directory / "test.xyz.gz").get_potential_energy() == -4.0
    assert (output_directory / "LICENSE").read_text() == "The source's terms."
    credit = (output_directory / "CREDIT.md").read_text(encoding="utf-8")
    assert all(download.MLEARN[k] in credit for k in ("citation", "commit", "licence"))


def test_missing_licence_file_is_only_a_warning(server_root, run_download, capsys):
    (server_root / "LICENSE").unlink()
    for name in ("training.json", "test.json"):
        (server_root / "data/Cu" / name).write_text(json.dumps([RECORD]))

    assert run_download("Cu") == 0
    assert "CREDIT.md links to the licence" in capsys.readouterr().err


@pytest.mark.parametrize("content", [json.dumps([RECORD])[:-9], "<html>", "[{}]", "7"])
def test_corrupt_file_preserves_previous_download(
    server_root, run_download, tmp_path, capsys, content
):
    (server_root / "data/Cu/test.json").write_text(content)
    previous_download = tmp_path / "mlearn-cu/test.xyz.gz"
    previous_download.parent.mkdir()
    previous_download.write_bytes(b"previous_download")

    assert run_download("Cu") == 1
    assert "test.json: truncated or not an mlearn file" in capsys.readouterr().err
    assert previous_download.read_bytes() == b"previous_download"


def test_catalogue_entries_are_pinned_and_credited():
    catalogue = tomllib.loads(download.CATALOGUE_PATH.read_text(encoding="utf-8"))

    for entry in catalogue.values():
        assert len(bytes.fromhex(entry["commit"])) == 20
        assert all(entry[key] for key in ("repository", "path", "licence", "citation"))
    assert download.DEFAULT_BASE_URL.endswith(
        f"/mlearn/{catalogue['mlearn']['commit']}"
    )

"""What `nnff inspect` reports on data with known faults."""

import json
from dataclasses import asdict, replace

import pytest
from ase import Atoms
from ase.build import bulk

from nnff.cli.dataset_report import format_dataset_summary
from nnff.data.dataset import Dataset
from nnff.data.reading import read_frames
from nnff.data.summary import summarize_dataset


def test_summary_has_distances_counts_and_duplicates():
    salt = bulk("NaCl", "rocksalt", a=5.6)
    fused = Atoms("Na2", [[0, 0, 0], [0, 0, 0.3]])
    summary = summarize_dataset(
        read_frames([salt, Atoms("H"), salt, fused], labelled=False)
    )

    text = format_dataset_summary(summary)
    report = json.loads(json.dumps(asdict(summary), allow_nan=False))
    assert (report["frames"], report["atoms"]) == (4, 7)
    assert report["atoms_by_element"] == {"H": 1, "Na": 4, "Cl": 2}
    distances = {k: v["distance"] for k, v in report["shortest_distances"].items()}
    assert distances == pytest.approx(
        {"Na-Na": 0.3, "Na-Cl": 2.8, "Cl-Cl": 5.6 / 2**0.5}
    )
    assert report["spreads"]["volume"]["max"] == pytest.approx(5.6**3 / 8)
    assert "frame 2: the same structure as the list of Atoms, frame 0" in text
    assert "frame 3: Na-Na only 0.300 Å apart" in text


def test_exactly_the_wrong_labels_are_suspect(shared):
    frames = list(read_frames(shared / "data/mlearn-si/train.xyz.gz"))
    frames[5] = replace(frames[5], forces=100 * frames[5].forces)
    frames[80] = replace(frames[80], energy=frames[80].energy - 50)
    frames[150] = replace(frames[150], energy=frames[150].energy + 50)

    suspects = summarize_dataset(Dataset(frames)).suspects

    assert [s.source_location for s in suspects] == [
        frames[i].source_location for i in (5, 80, 150)
    ]

"""Default settings on real DFT. Epochs are fixed, so nothing here is timed."""

import pytest

import nnff
from nnff.data.reading import read_frames


def test_silicon_reaches_published_errors_in_few_epochs(shared):
    data = shared / "data/mlearn-si"

    errors = nnff.evaluate(
        nnff.train(data / "train.xyz.gz", epochs=4), data / "test.xyz.gz"
    )

    assert errors.energy_rmse < 3.5e-3
    assert errors.energy_mae < 3e-3
    assert errors.force_rmse < 0.095


@pytest.mark.parametrize(("name", "frame_count"), [("aspirin", 60), ("water", 10)])
def test_molecule_and_liquid_errors_decrease(shared, name, frame_count):
    sample = read_frames(shared / f"data/{name}/train.xyz.gz")[:frame_count]

    errors = [
        row["valid_force_rmse"]
        for row in nnff.train(sample, epochs=3).record["history"]
    ]

    assert errors[3] < errors[1] < 0.5 * errors[0]

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import nnff
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_copper,
    make_labelled_alloys,
)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture(scope="session")
def shared():
    """The directory of reference data sets and format samples."""
    if "NNFF_SHARED" not in os.environ:
        pytest.skip("NNFF_SHARED does not name the directory of reference data")
    return Path(os.environ["NNFF_SHARED"]).resolve()


@pytest.fixture(scope="session", params=["mtp", "dp", "two_layer"])
def family_name(request):
    return request.param


@pytest.fixture(scope="session")
def trained(family_name):
    """A small Cu-Au model of each family, fitted to EMT."""
    return nnff.train(make_labelled_alloys(40), epochs=4, **SMALL_SETTINGS[family_name])


@pytest.fixture
def empty_plots(monkeypatch):
    """Write a run's plots as placeholder files, as drawing dominates a tiny run."""
    for name in "draw_learning_curve", "ParityPlot.draw":
        monkeypatch.setattr(
            f"nnff.training.run_directory.{name}",
            lambda _, path: Path(path).write_text("plot"),
        )


@pytest.fixture(scope="session")
def copper_model_path(tmp_path_factory):
    """A small model of strained and displaced fcc copper, fitted to EMT."""
    rng, frames = np.random.default_rng(0), []
    for _ in range(60):
        atoms = make_copper(rng.uniform(10.6, 12.4)) * 2
        strain = np.eye(3) + rng.normal(0, 0.015, (3, 3))
        atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
        atoms.rattle(rng.uniform(0, 0.1), rng=rng)
        frames.append(label_with_emt(atoms))
    path = tmp_path_factory.mktemp("copper") / "model.h5"
    nnff.train(frames, epochs=6, **SMALL_SETTINGS["mtp"] | {"cutoff": 5.5}).save(path)
    return path

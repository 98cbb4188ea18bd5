"""Write the files of this directory. It runs only with nnff at commit bc3b641.

    cd tests/serialization/version_1 && PYTHONPATH=OLD_CHECKOUT python generate.py

The files stand for what users have stored, so they are never written again by a later
nnff. All paths are relative, since a data set records where its frames came from.
"""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from nnff.settings import Settings
from nnff.training.clock import Clock

import nnff
from nnff.cli.main import main
from nnff.training.job import Job, Stepped

MTP = {"cutoff": 4.5, "channels": [2, 1, 1], "level": 12, "hidden": [1]}
SMALLER_MTP = MTP | {"channels": [2, 1], "level": 4}
DP = {"model": "dp", "cutoff": 4.5, "embedding": [2, 4], "axis": 2, "hidden": [3]}
PARTIAL = {"epochs": 3, "batch_size": 2, "valid_fraction": 0.2, "precision": "float64"}
CHECKPOINTS = {
    "ekf": SMALLER_MTP | PARTIAL,
    "ekf-blocks": SMALLER_MTP | PARTIAL | {"block_size": 30},
    "ekf-init": PARTIAL | {"init": "dp/model.h5", "data": "new.xyz"},
    "rlekf": SMALLER_MTP | PARTIAL | {"optimizer": "rlekf", "block_size": 30},
    "bpm": SMALLER_MTP | PARTIAL | {"optimizer": "bpm"},
    "adam": DP | PARTIAL | {"optimizer": "adam"},
}
INTERRUPTED_UPDATE = 9  # within the second epoch


def make_frame(seed):
    rng = np.random.default_rng(seed)
    atoms = bulk("Cu", a=3.8) * (2, 2, 2)
    atoms.symbols = rng.permutation(np.resize(["Cu", "Au"], len(atoms)))
    strain = np.eye(3) + rng.normal(0, 0.02, (3, 3))
    atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
    atoms.positions += rng.normal(0, 0.12, (len(atoms), 3))
    atoms.calc = EMT()
    atoms.calc = SinglePointCalculator(
        atoms,
        energy=atoms.get_potential_energy(),
        forces=atoms.get_forces(),
        stress=atoms.get_stress(),
    )
    return atoms


def compute_predictions(model, structures, with_std=False):
    calculator = nnff.Calculator(model, precision="float64")
    names = ["energy", "forces", "stress"] + (["forces_std"] if with_std else [])
    return [
        {
            name: np.asarray(calculator.get_property(name, atoms)).tolist()
            for name in names
        }
        for atoms in structures
    ]


def write_checkpoint(directory, options):
    """Interrupt a run, and return its validation indices and uninterrupted history."""
    settings = dict(options)
    data, init = settings.pop("data", "train.xyz"), settings.pop("init", None)
    clock = Clock()
    job = Job(data, Settings.of(settings), init=init, out=directory)
    for event in job.events(clock):
        if isinstance(event, Stepped):
            clock.interrupted = event.run.position.updates >= INTERRUPTED_UPDATE
    assert event.run.position.epoch == 1 and event.run.position.offset > 0
    for name in "model.h5", "history.csv", "settings.toml":
        Path(directory, name).unlink()
    model = nnff.train(data, init=init, **settings)
    return {
        "options": options,
        "validation_indices": event.run.plan.validation.tolist(),
        "history": model.record["history"],
    }


def write_fixtures():
    ase.io.write("train.xyz", [make_frame(seed) for seed in range(16)])
    ase.io.write("new.xyz", [make_frame(seed) for seed in range(20, 36)])
    # One structure is like the training frames. The other is compressed so far that
    # the repulsion and the extrapolation guard act.
    probes = [make_frame(98).copy(), make_frame(99).copy()]
    probes[1].set_cell(0.8 * probes[1].cell, scale_atoms=True)
    ase.io.write("probes.xyz", probes)
    probes = ase.io.read("probes.xyz", ":")

    expected = {"models": {}, "checkpoints": {}}
    for name, settings in {"mtp": MTP, "dp": DP}.items():
        shutil.rmtree(name, ignore_errors=True)
        model = nnff.train("train.xyz", out=name, epochs=4, **settings)
        for unused in "learning-curve.png", "parity.png", "checkpoint.h5":
            Path(name, unused).unlink()
        tuned = nnff.train("new.xyz", init=f"{name}/model.h5", epochs=3)
        expected["models"][name] = {
            "predictions": compute_predictions(model, probes, with_std=True),
            "force_rmse": {
                data: nnff.evaluate(model, data).force_rmse
                for data in ("train.xyz", "new.xyz")
            },
            "fine_tuned_force_rmse": {
                data: nnff.evaluate(tuned, data).force_rmse
                for data in ("train.xyz", "new.xyz")
            },
        }
    for name, options in CHECKPOINTS.items():
        directory = f"checkpoints/{name}"
        shutil.rmtree(directory, ignore_errors=True)
        expected["checkpoints"][name] = write_checkpoint(directory, options)

    assert not main(["convert", "train.xyz", "-o", "train.h5"])
    assert not main(["export", "mtp/model.h5", "--to", "lammps", "-o", "lammps.pkl"])
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures()

"""Small labelled frames and untrained models for tests."""

from dataclasses import replace
from functools import cache

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from nnff.config import Settings
from nnff.data.neighbors import find_pairs
from nnff.data.reading import read_frames
from nnff.graph.structures import StructureBatch
from nnff.training.planning import make_plan

# Sizes that keep a test to a fraction of a second.
SMALL_SETTINGS = {
    "mtp": {
        "model": "mtp",
        "cutoff": 4.5,
        "channels": (4, 3, 2, 1),
        "level": 14,
        "hidden": (2,),
    },
    "two_layer": {
        "model": "mtp",
        "cutoff": 4.5,
        "layers": 2,
        "channels": (2, 2, 1),
        "level": 8,
        "hidden": (2,),
    },
    "dp": {
        "model": "dp",
        "cutoff": 4.5,
        "embedding": (4, 8),
        "axis": 2,
        "hidden": (6, 6),
    },
}


def label_with_emt(atoms, **overrides):
    """Return a copy with EMT's labels, overridden by `overrides`."""
    atoms = atoms.copy()
    atoms.calc = EMT()
    labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    if atoms.pbc.all():
        labels["stress"] = atoms.get_stress()
    atoms.calc = SinglePointCalculator(atoms, **labels | overrides)
    return atoms


def make_alloy(seed, elements=("Cu", "Au"), repeat=(2, 2, 2), rattle=0.12):
    """A strained and rattled fcc cell that has each of the elements."""
    rng = np.random.default_rng(seed)
    atoms = bulk("Cu", a=3.8) * repeat
    atoms.symbols = rng.permutation(np.resize(elements, len(atoms)))
    atoms.set_cell(
        atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True
    )
    atoms.positions += rng.normal(0, rattle, (len(atoms), 3))
    return atoms


@cache
def make_labelled_alloys(count, first=0, elements=("Cu", "Au"), repeat=(2, 2, 2)):
    seeds = range(first, first + count)
    return [label_with_emt(make_alloy(seed, elements, repeat)) for seed in seeds]


@cache
def make_random_model(family_name, elements=("Cu", "Au")):
    """Return an untrained model in which every parameter affects the predictions."""
    data = read_frames(make_labelled_alloys(6, elements=elements))
    settings = Settings.from_mapping(SMALL_SETTINGS[family_name] | {"device": "cpu"})
    model = make_plan(data, None, settings).initial_model
    noise = np.random.default_rng(0).normal(size=len(model.parameters))
    return replace(model, parameters=model.parameters + 0.1 * model.prior_std * noise)


def make_structures(model, frames):
    """Return `frames` as one batch, with float64 pair vectors."""
    return StructureBatch.concatenate(
        [
            StructureBatch.from_pairs(
                model.architecture.atomic_numbers.searchsorted(atoms.numbers),
                find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, model.cutoff),
                atoms.cell.volume,
            )
            for atoms in frames
        ]
    )


def make_irregular_frames(elements=("Cu", "Au")):
    """Return frames with repeated periodic images, no neighbors and few neighbors."""
    cluster = make_alloy(2, elements, repeat=(3, 2, 1))
    cluster.pbc = False
    return [make_alloy(1, elements, repeat=(1, 1, 2)), Atoms("Au"), cluster]


def make_copper(volume=11.6, cubic=False):
    """An fcc cell of `volume` Å³/atom, with EMT as its calculator."""
    atoms = bulk("Cu", a=(4 * volume) ** (1 / 3), cubic=cubic)
    atoms.calc = EMT()
    return atoms

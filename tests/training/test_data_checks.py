"""Contradictory labels are refused, and consistent ones are not."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from numpy.testing import assert_allclose

import nnff
from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.data.reading import read_frames
from nnff.graph.batches import BatchLoader
from nnff.training.data_checks import check_labels
from nnff.training.data_checks.length_units import check_length_unit
from nnff.training.data_checks.surrogate import compute_design_matrices
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)


@cache
def make_frames(count=40, elements=("Cu",), repeat=(2, 2, 3)):
    return list(read_frames(make_labelled_alloys(count, 0, elements, repeat)))


def check_frames(frames, **settings):
    dataset = Dataset(frames)
    atomic_numbers = np.array(dataset.elements)
    check_length_unit(dataset)
    loader = BatchLoader(dataset, atomic_numbers, 5.0)
    check_labels(dataset, loader, atomic_numbers, 5.0, Settings(**settings))


def scale_fields(frames, **factors):
    return [
        replace(
            frame,
            **{name: factor * getattr(frame, name) for name, factor in factors.items()},
        )
        for frame in frames
    ]


def shift_energies(frames, offset):
    return [replace(f, energy=f.energy + offset * len(f.numbers)) for f in frames]


def test_surrogate_forces_and_stress_match_finite_differences():
    atoms, step = make_alloy(0), 1e-3  # pair vectors are float32

    def compute_design(displacement=0.0, strain=0.0):
        moved = atoms.copy()
        moved.positions[0, 1] += displacement
        moved.set_cell(moved.cell @ np.diag([1, 1, 1 + strain]), scale_atoms=True)
        atomic_numbers = np.array([29, 79])
        loader = BatchLoader(read_frames([moved], labelled=False), atomic_numbers, 5.0)
        return compute_design_matrices(
            loader.load_frame(0).structures, atomic_numbers, 5.0
        )

    def differentiate_energy(name):
        high, low = (compute_design(**{name: s}).energies[0] for s in (step, -step))
        return len(atoms) * (high - low) / (2 * step)

    design = compute_design()
    assert abs(design.forces[0, 1]).max() > 0.5
    assert_allclose(
        design.forces[0, 1], -differentiate_energy("displacement"), atol=0.01
    )
    assert_allclose(
        design.stresses[0, 2],
        differentiate_energy("strain") / atoms.get_volume(),
        atol=0.005,
    )


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ({"forces": -1}, "forces are gradients, with the opposite sign"),
        ({"forces": units.Bohr / units.Hartree}, r"hartree/bohr \(multiply by 51.42"),
        ({"forces": -23.06}, "gradients in kcal/mol/Å"),
        ({"forces": units.Bohr}, "eV/bohr"),
        ({"energy": 1 / units.Hartree}, r"in hartree \(multiply by 27.21"),
        ({"energy": 1 / 12}, "per atom"),
        ({"stress": -1}, "stresses have the opposite sign"),
        ({"stress": 1 / units.GPa}, "in GPa"),
        ({"stress": -12 * 13.7}, "virials"),
        ({"energy": 23.06, "forces": 23.06}, "energies are in kcal/mol and the forces"),
        ({"stress": 0}, "stress of .* frames 0-39 is exactly 0"),
        ({"energy": 0}, "energy of .* frames 0-39 is exactly 0"),
        ({"positions": 0.1, "cell": 0.1}, "nanometers"),
        (
            {"positions": 1 / units.Bohr, "cell": 1 / units.Bohr},
            "unit is probably bohr",
        ),
    ],
    ids=str,
)
def test_wrong_sign_or_unit_is_refused_with_its_cause(factors, expected):
    with pytest.raises(nnff.InputError, match=expected):
        check_frames(scale_fields(make_frames(), **factors))


def test_stress_sign_is_checked_against_energies_of_one_atom_cells():
    with pytest.raises(nnff.InputError, match="stresses have the opposite sign"):
        check_frames(scale_fields(make_frames(repeat=(1, 1, 1)), stress=-1))


@pytest.mark.parametrize(("count", "factor"), [(8, -1), (20, -1), (12, 1 / 51.4)])
def test_wrong_forces_in_some_frames_are_refused(count, factor):
    frames = make_frames()

    with pytest.raises(
        nnff.InputError, match=f"forces of .* frames (0-{count - 1}|20-39) are"
    ):
        check_frames(scale_fields(frames[:count], forces=factor) + frames[count:])


def test_wrong_stress_in_one_file_is_refused():
    frames = make_frames()
    second_file = [
        replace(frame, source_location=f"b.xyz, frame {index}")
        for index, frame in enumerate(scale_fields(frames[20:], stress=-1))
    ]

    with pytest.raises(nnff.InputError, match=r"^b\.xyz: .* opposite sign"):
        check_frames(frames[:20] + second_file)


@pytest.mark.parametrize(
    ("factor", "expected"), [(-1, "opposite sign"), (1 / units.GPa, "in GPa")]
)
def test_wrong_stress_in_some_frames_is_refused(factor, expected):
    frames = make_frames()

    with pytest.raises(
        nnff.InputError, match=f"stresses of .* frames 0-11 .*{expected}"
    ):
        check_frames(scale_fields(frames[:12], stress=factor) + frames[12:])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([0, 1, 2, 5, 3, 4], "xx yy zz xy yz xz"),
        ([0, 1, 2, 5, 4, 3], "xx yy zz xy xz yz"),
    ],
)
def test_stress_in_another_order_is_refused(columns, expected):
    frames = [replace(frame, stress=frame.stress[columns]) for frame in make_frames()]

    with pytest.raises(nnff.InputError, match=f"in the order {expected}"):
        check_frames(frames)


def test_gradients_without_other_labels_are_refused():
    frames = [replace(frame, energy=None, stress=None) for frame in make_frames()[:8]]

    with pytest.raises(nnff.InputError, match="forces are gradients"):
        check_frames(scale_fields(frames, forces=-1))


def test_zero_forces_of_displaced_atoms_are_refused():
    frames = scale_fields(make_frames()[:12], forces=0) + make_frames()[12:]

    with pytest.raises(nnff.InputError, match=r"forces of .* 0-11 is exactly 0"):
        check_frames(frames)


def test_gradients_of_two_atom_cells_are_refused():
    frames = make_frames(repeat=(2, 1, 1))

    check_frames(frames)
    with pytest.raises(nnff.InputError, match="forces are gradients"):
        check_frames(scale_fields(frames, forces=-1))


def make_random_alloys():
    """Cu-Au cells whose composition and displacements vary widely."""
    rng = np.random.default_rng(0)
    structures = [
        make_alloy(seed, rattle=rng.uniform(0.03, 0.15)) for seed in range(40)
    ]
    for atoms in structures:
        atoms.symbols = rng.permutation(["Au", *rng.choice(["Cu", "Au"], 7)])
    return list(read_frames(list(map(label_with_emt, structures))))


@pytest.mark.parametrize("offset", [1.0, -500.0])
def test_other_energy_zero_of_one_element_is_named(offset):
    frames = make_random_alloys()
    check_frames(frames)
    for index, frame in enumerate(frames[:12]):
        energy = frame.energy + offset * np.sum(frame.numbers == 79)
        frames[index] = replace(frame, energy=energy)

    with pytest.raises(nnff.InputError, match=r"energy zeros.* frames 0-11 have"):
        check_frames(frames)


@pytest.mark.parametrize(
    ("count", "offset"), [(12, -3.7), (4, -1300), (19, 0.3), (12, 0.06)]
)
def test_groups_with_other_energy_zero_are_named(count, offset):
    frames = shift_energies(make_frames()[:count], offset) + make_frames()[count:]

    with pytest.raises(
        nnff.InputError, match=f"energy zeros.* frames 0-{count - 1} have"
    ) as error:
        check_frames(frames)

    reported = float(str(error.value).partition("offset of ")[2].split()[0])
    assert reported == pytest.approx(offset, rel=0.1)
    check_frames(frames, energy_weight=0)


@pytest.mark.parametrize(
    "reference_energies",
    [{"Cu": -45000}, {"Cu": -3.51, "Au": -3.8}, {"Cu": 3.51, "Au": 380}],
    ids=str,
)
def test_impossible_reference_energies_are_refused(reference_energies):
    frames = make_labelled_alloys(4) + make_labelled_alloys(4, elements=("Cu",))

    with pytest.raises(nnff.InputError, match=r"reference energy of .* binding energy"):
        nnff.train(
            frames, reference_energies=reference_energies, **SMALL_SETTINGS["mtp"]
        )


def make_mixed_phases():
    slab = fcc111("Cu", (2, 2, 3), vacuum=6, periodic=True)
    phases = [
        slab,
        bulk("Cu", "sc", a=2.4) * 2,
        bulk("Cu", "diamond", a=5.3) * (2, 2, 1),
    ] * 6
    phases = [atoms.copy() for atoms in phases]
    for seed, atoms in enumerate(phases):
        atoms.rattle(0.04, seed=seed)
    dimers = [Atoms("Cu2", [(0, 0, 0), (r, 0, 0)]) for r in np.linspace(0.7, 6, 12)]
    others = read_frames(list(map(label_with_emt, [*phases, *dimers, Atoms("Cu")])))
    return [*others, *make_frames()[:10], *make_frames(6, ("Cu", "Au"))]


CONSISTENT_SETS = {
    "one frame": lambda: make_frames()[:1],
    "five frames": lambda: make_frames()[:5],
    "copies": lambda: make_frames()[:1] * 12,
    "one-atom cells": lambda: make_frames(repeat=(1, 1, 1)),
    "no energies": lambda: [replace(f, energy=None) for f in make_frames()],
    "no forces": lambda: [replace(f, forces=None) for f in make_mixed_phases()],
    "only energies": lambda: [
        replace(f, forces=None, stress=None) for f in make_frames()
    ],
    "mixed phases": make_mixed_phases,
    "stretched crystal": lambda: list(
        read_frames(
            [
                label_with_emt(frame.to_atoms())
                for frame in scale_fields(make_frames()[:6], positions=1.3, cell=1.3)
            ]
        )
    ),
    "stress 20% off": lambda: scale_fields(make_frames(), stress=0.8),
    "two outliers": lambda: (
        shift_energies(scale_fields(make_frames()[:2], forces=100), 6)
        + make_frames()[2:]
    ),
    "zero weight": lambda: (
        scale_fields(make_frames()[:20], forces=-1, weight=0) + make_frames()[20:]
    ),
    "solid argon": lambda: [
        replace(f, numbers=0 * f.numbers + 18)
        for f in scale_fields(make_frames()[:2], positions=1.4, cell=1.4)
    ],
}


@pytest.mark.parametrize("name", CONSISTENT_SETS)
def test_consistent_data_is_accepted(name):
    assert check_frames(CONSISTENT_SETS[name]()) is None


@pytest.mark.parametrize("name", ["mlearn-cu", "mlearn-si", "acac"])
def test_dft_data_is_accepted_unless_forces_are_negated(shared, name):
    frames = list(read_frames(shared / f"data/{name}/train.xyz.gz"))[::2]

    check_frames(frames)
    with pytest.raises(nnff.InputError, match="gradients"):
        check_frames(scale_fields(frames, forces=-1))


def test_small_subsets_of_alloys_are_accepted():
    frames = make_random_alloys()

    for size in 1, 8, 12:
        for start in range(0, len(frames), 5):
            assert check_frames(frames[start : start + size]) is None


def test_train_refuses_gradients_unless_checks_are_disabled():
    frames, settings = scale_fields(make_frames(), forces=-1), SMALL_SETTINGS["mtp"]

    with pytest.raises(nnff.InputError, match="--no-check-data"):
        nnff.train(frames, epochs=1, **settings)
    assert nnff.train(
        frames, epochs=1, check_data=False, energy_weight=0, stress_weight=0, **settings
    ).uncertainty

"""Physical invariants that hold for any parameters."""

from itertools import product

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.stress import voigt_6_to_full_3x3_stress as as_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import nnff
from nnff.data.neighbors import Pairs, find_pairs
from nnff.graph.structures import StructureBatch
from nnff.models.prediction import predict_observables
from tests.samples import make_alloy, make_random_model

pytestmark = pytest.mark.filterwarnings("ignore::nnff.ExtrapolationWarning")

given_seed = given(seed=st.integers(0, 10**6))
few_examples = settings(max_examples=8, deadline=None, derandomize=True)
ROUNDING = {"rtol": 1e-9, "atol": 1e-9}  # float64, through some thousands of operations


@pytest.fixture(scope="module")
def model(family_name):
    return make_random_model(family_name)


def compute_results(model, atoms):
    calculator = nnff.Calculator(model, precision="float64")
    calculator.calculate(atoms)
    return calculator.results


def assert_results_equal(actual, expected, names=("energy", "forces", "stress")):
    assert abs(actual["forces"]).max() > 1e-3  # zero forces would pass trivially
    for name in names:
        assert_allclose(actual[name], expected[name], **ROUNDING)


def predict_from_pairs(model, atoms, pairs):
    species = model.architecture.atomic_numbers.searchsorted(atoms.numbers)
    structures = StructureBatch.from_pairs(species, pairs, atoms.cell.volume)
    return predict_observables(model.create_potential(precision="float64"), structures)


@few_examples
@given_seed
@pytest.mark.parametrize("determinant", [1, -1], ids=["rotation", "reflection"])
def test_results_are_equivariant(model, determinant, seed):
    rotation = determinant * Rotation.random(random_state=seed).as_matrix()
    atoms, rotated = make_alloy(seed), make_alloy(seed)
    rotated.set_cell(atoms.cell @ rotation.T, scale_atoms=True)

    before, after = compute_results(model, atoms), compute_results(model, rotated)

    assert_results_equal(
        before | {"forces": before["forces"] @ rotation.T},
        after,
        ["energies", "forces"],
    )
    assert_allclose(
        as_matrix(after["stress"]),
        rotation @ as_matrix(before["stress"]) @ rotation.T,
        **ROUNDING,
    )


@few_examples
@given_seed
def test_results_are_invariant_under_translation_and_unwrapping(model, seed):
    atoms, moved = make_alloy(seed), make_alloy(seed)
    moved.positions += np.random.default_rng(seed).normal(0, 5, 3)
    moved.positions[2] += 5 * atoms.cell[0] - 3 * atoms.cell[2]

    assert_results_equal(compute_results(model, atoms), compute_results(model, moved))


@few_examples
@given_seed
def test_results_are_permuted_with_the_atoms(model, seed):
    atoms = make_alloy(seed)
    order = np.random.default_rng(seed).permutation(len(atoms))

    before, after = compute_results(model, atoms), compute_results(model, atoms[order])

    names = "energies", "forces", "stresses"
    assert_results_equal({name: before[name][order] for name in names}, after, names)


def test_results_are_invariant_under_cell_handedness(model):
    atoms, left_handed = make_alloy(1), make_alloy(1)
    left_handed.set_cell(atoms.cell[[1, 0, 2]])

    assert_results_equal(
        compute_results(model, atoms), compute_results(model, left_handed)
    )


@pytest.mark.parametrize(
    ("atoms", "repeat"),
    [(bulk("Cu", a=3.7), 3), (make_alloy(2), 2), (make_alloy(3), 6)],
    ids=["cell within the cutoff", "alloy", "many chunks"],
)
def test_supercell_results_equal_primitive_results(model, atoms, repeat):
    primitive, supercell = (
        compute_results(model, atoms),
        compute_results(model, atoms * repeat),
    )

    assert abs(primitive["stress"]).max() > 1e-4
    assert_allclose(supercell["energy"], repeat**3 * primitive["energy"], **ROUNDING)
    assert_allclose(
        supercell["forces"], np.tile(primitive["forces"], (repeat**3, 1)), **ROUNDING
    )
    assert_allclose(supercell["stress"], primitive["stress"], **ROUNDING)


def test_per_atom_results_sum_to_totals(model):
    results = compute_results(model, make_alloy(4))

    assert_allclose(results["energies"].sum(), results["energy"], **ROUNDING)
    assert_allclose(results["stresses"].sum(axis=0), results["stress"], **ROUNDING)
    assert_allclose(results["forces"].sum(axis=0), 0, **ROUNDING)


@pytest.mark.parametrize("scale", [1.25, 1, 0.9, 0.8, 0.6])
def test_forces_and_stress_match_finite_differences(trained, scale):
    """The scaled cells activate the repulsion and the guard."""
    atoms = make_alloy(5, repeat=(2, 2, 1))
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    atoms.calc = nnff.Calculator(trained, precision="float64")
    forces, stress = atoms.get_forces(), atoms.get_stress()

    step_size = 1e-6  # truncation ~ step², rounding ~ 1e-16 · energy / step_size
    assert abs(forces).max() > 0.01
    assert_allclose(
        forces, calculate_numerical_forces(atoms, step_size), rtol=1e-5, atol=1e-5
    )
    assert_allclose(
        stress, calculate_numerical_stress(atoms, step_size), rtol=1e-5, atol=1e-6
    )


def test_float32_agrees_with_float64(trained):
    atoms = make_alloy(6, repeat=(3, 3, 3))
    atoms.calc = nnff.Calculator(trained)

    exact = compute_results(trained, atoms)

    assert atoms.get_forces().dtype == np.float64
    assert_allclose(
        atoms.get_potential_energy(), exact["energy"], atol=2e-6 * len(atoms)
    )
    assert_allclose(atoms.get_forces(), exact["forces"], atol=1e-4)


def test_energy_and_force_are_continuous_at_cutoff(model):
    def compute_dimer_results(distance):
        return compute_results(model, Atoms("CuAu", [[0, 0, 0], [0, 0, distance]]))

    isolated_energy = sum(
        compute_results(model, Atoms(symbol))["energy"] for symbol in ("Cu", "Au")
    )
    inside, outside = (
        compute_dimer_results(model.cutoff - 1e-6),
        compute_dimer_results(model.cutoff + 1e-6),
    )

    assert abs(compute_dimer_results(model.cutoff - 1)["forces"]).max() > 1e-4
    assert_allclose(
        [inside["energy"], outside["energy"]], isolated_energy, rtol=0, atol=1e-11
    )
    assert_allclose(inside["forces"], 0, atol=1e-6)  # they fall as (r_c - r)²
    assert_array_equal(outside["forces"], 0)


def test_pairs_beyond_the_cutoff_add_exactly_zero(model):
    atoms = make_alloy(7)
    extended_pairs = find_pairs(
        atoms.positions, atoms.cell.array, atoms.pbc, model.cutoff + 2
    )
    is_within_cutoff = np.linalg.norm(extended_pairs.vectors, axis=1) < model.cutoff

    with_skin = predict_from_pairs(model, atoms, extended_pairs)
    without = predict_from_pairs(
        model, atoms, Pairs(*(part[is_within_cutoff] for part in extended_pairs))
    )

    assert not is_within_cutoff.all()
    assert_array_equal(with_skin.energies, without.energies)
    assert_array_equal(with_skin.forces, without.forces)


def make_slab(vacuum):
    atoms = fcc111("Cu", (2, 2, 2), a=3.7, vacuum=vacuum)
    atoms.symbols[::3] = "Au"
    atoms.rattle(0.1, seed=1)
    return atoms


def make_tilted_wire():
    atoms = make_alloy(8, repeat=(1, 2, 2))
    atoms.set_cell([atoms.cell[0], [0, 0, 0], [0, 0, 0]])
    atoms.pbc = True, False, False
    return atoms


def make_compressed_cell():
    atoms = make_alloy(9)
    atoms.set_cell(atoms.cell * 0.7, scale_atoms=True)
    return atoms


@pytest.mark.parametrize(
    "atoms",
    [make_slab(0.3), make_slab(None), make_tilted_wire(), make_compressed_cell()],
    ids=["slab", "slab with no third vector", "wire", "many neighbors"],
)
def test_neighbor_list_matches_brute_force_search(model, atoms):
    before = atoms.copy()
    images = product(*(range(-4, 5) if periodic else [0] for periodic in atoms.pbc))
    shifts = np.array(list(images)) @ atoms.cell.array
    vectors = atoms.positions[None, :, None] - atoms.positions[:, None, None] + shifts
    lengths = np.linalg.norm(vectors, axis=3)
    is_within_cutoff = (lengths > 0) & (lengths < model.cutoff)

    brute_force = predict_from_pairs(
        model, atoms, Pairs(*is_within_cutoff.nonzero()[:2], vectors[is_within_cutoff])
    )

    expected = {"energy": brute_force.energies[0], "forces": brute_force.forces}
    assert_results_equal(compute_results(model, atoms), expected, expected)
    assert atoms == before


@pytest.mark.parametrize("symbols", ["Cu2", "CuAu", "Au2"])
def test_dimer_energy_decreases_monotonically_at_short_range(trained, symbols):
    min_distance = trained.architecture.min_pair_distances[
        int(symbols == "Au2"), int(symbols != "Cu2")
    ]
    distances = np.linspace(0.3, 0.7 * min_distance, 60)
    atoms = Atoms(symbols, [[0, 0, 0], [0, 0, 1]], calculator=nnff.Calculator(trained))

    energies = []
    for atoms.positions[1, 2] in distances:
        energies.append(atoms.get_potential_energy())

    assert (np.diff(energies) < 0).all()


def test_repulsion_matches_zbl_formula(trained):
    def compute_dimer_energy(r):
        return compute_results(trained, Atoms("Cu2", [[0, 0, 0], [0, 0, r]]))["energy"]

    def compute_zbl_energy(r):
        x = r * 2 * 29**0.23 / 0.46850
        terms = [
            (0.18175, 3.19980),
            (0.50986, 0.94229),
            (0.28022, 0.40290),
            (0.02817, 0.20162),
        ]
        return 14.3996 * 29**2 / r * sum(a * np.exp(-b * x) for a, b in terms)

    # The spline smooths over about 0.01 Å.
    assert_allclose(
        compute_dimer_energy(0.7) - compute_dimer_energy(1.2),
        compute_zbl_energy(0.7) - compute_zbl_energy(1.2),
        rtol=5e-3,
    )


def test_compressed_energy_exceeds_uncompressed_energy(trained):
    atoms = make_alloy(10)
    relaxed, cell = compute_results(trained, atoms)["energy"], atoms.cell.copy()

    for scale in np.linspace(0.85, 0.4, 30):
        atoms.set_cell(cell * scale, scale_atoms=True)
        assert compute_results(trained, atoms)["energy"] > relaxed


@pytest.mark.parametrize("scale", [0.9, 0.85, 0.8, 0.7])
def test_cell_compressed_beyond_training_has_positive_pressure(trained, scale):
    atoms = make_alloy(10)
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)

    assert (compute_results(trained, atoms)["stress"][:3] < 0).all()

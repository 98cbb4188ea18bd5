"""Conformers, seeds and dissociation paths of molecules."""

from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.morse import MorsePotential
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from numpy.testing import assert_allclose, assert_array_equal

from nnff.active_learning import exploration
from nnff.active_learning.bonds import (
    THERMAL_STRAIN,
    create_conformer,
    displace_molecule,
    find_covalent_bonds,
    is_molecule,
)
from nnff.validation.molecules import find_bonds


class ScoredMorse(MorsePotential):
    implemented_properties = ("energy", "forces", "extrapolation_score")

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, ["energy", "forces"], system_changes)
        self.results["extrapolation_score"] = np.zeros(len(atoms))


def create_wrapped_butane():
    atoms = molecule("trans-butane", cell=[14, 14, 14], pbc=True)
    atoms.wrap()  # it lies across the corner of the cell
    return atoms


@pytest.mark.parametrize("butane", [molecule("trans-butane"), create_wrapped_butane()])
def test_conformers_cover_torsion_and_preserve_bonds(butane):
    rng = np.random.default_rng(0)

    conformers = [create_conformer(butane, rng) for _ in range(12)]

    dihedrals = np.array([c.get_dihedral(0, 1, 2, 3, mic=True) for c in conformers])
    assert (dihedrals < 120).any()
    assert (dihedrals > 240).any()
    for conformer in conformers:
        assert_array_equal(find_bonds(conformer), find_bonds(butane))
        assert find_covalent_bonds(butane).compute_max_strain(conformer) < 1e-9


@pytest.mark.parametrize("name", ["C2H4", "C6H6"])
def test_double_bonds_and_rings_are_not_twisted(name):
    conformer = create_conformer(molecule(name), np.random.default_rng(0))

    assert_allclose(conformer.positions, molecule(name).positions)


@pytest.mark.parametrize("butane", [molecule("trans-butane"), create_wrapped_butane()])
def test_displacements_bend_more_than_they_stretch(butane):
    displaced = displace_molecule(butane, 1.0, np.random.default_rng(0))

    strain = find_covalent_bonds(butane).compute_max_strain(displaced)
    assert THERMAL_STRAIN / 2 < strain < 2.1 * THERMAL_STRAIN  # clipped at 2 stds
    assert (displaced.positions - butane.positions).std() > 0.05


def test_only_free_covalent_structures_are_molecules():
    constrained = molecule("H2O")
    constrained.set_constraint(FixAtoms([0]))

    assert is_molecule(create_wrapped_butane())
    assert not any(map(is_molecule, [constrained, bulk("C"), Icosahedron("Cu", 2)]))


@pytest.mark.parametrize(("bond_energy", "dissociates"), [(0.1, True), (5.0, False)])
def test_dissociation_is_found_only_for_weak_bond(
    monkeypatch, bond_energy, dissociates
):
    monkeypatch.setattr(exploration, "STEPS_PER_CANDIDATE", 20)
    monkeypatch.setattr(exploration, "DISSOCIATION_WALKER_COUNT", 4)
    dimer = Atoms("N2", [(0, 0, 0), (0, 0, 1.1)])
    calculator = ScoredMorse(epsilon=bond_energy, r0=1.1, rho0=2.5)
    calculator.model = SimpleNamespace(architecture=SimpleNamespace(energy_scale=2.0))

    frames = exploration.find_dissociation_paths(
        [dimer], calculator, 1000, np.random.default_rng(0)
    )

    assert bool(frames) == dissociates
    if dissociates:
        assert frames[-1].get_distance(0, 1) > 1.6 * 1.1


def test_walker_offers_no_frame_beyond_force_limit(monkeypatch):
    monkeypatch.setattr(exploration, "STEPS_PER_CANDIDATE", 50)
    dimer = Atoms("N2", [(0, 0, 0), (0, 0, 1.5)])  # it falls into the repulsive wall
    calculator = ScoredMorse(epsilon=8.0, r0=1.1, rho0=2.5)
    walker = exploration.Walker(300, pressure=None, is_annealed=False)
    limits = exploration.WalkerLimits(np.inf, np.inf, max_force=10.0)

    trajectory = exploration.run_walker(
        dimer, dimer, walker, calculator, limits, np.random.default_rng(0)
    )

    assert not trajectory.is_complete
    (last,) = trajectory.candidates
    assert last.get_distance(0, 1) < 1.2
    assert abs(calculator.get_forces(last)).max() <= limits.max_force

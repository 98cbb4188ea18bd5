"""Properties of EMT and of a Morse dimer, against independent calculations."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.eos import calculate_eos
from ase.optimize import BFGS
from pytest import approx

from nnff.validation.cells import open_vacuum_directions
from nnff.validation.defects import _create_slabs
from nnff.validation.properties import compute_properties
from tests.samples import make_copper


@pytest.fixture(scope="module")
def copper():
    start = make_copper(12.2)
    return compute_properties(EMT(), start)


def test_volume_and_bulk_modulus_match_fitted_equation_of_state(copper):
    volume, energy, modulus = calculate_eos(make_copper()).fit()

    assert copper.volume_per_atom == approx(volume, rel=1e-3)
    assert copper.energy_per_atom == approx(energy, abs=1e-4)
    assert copper.bulk_modulus == approx(modulus / units.GPa, rel=0.01)
    assert copper.lattice_parameters[0] == approx((4 * volume) ** (1 / 3), rel=1e-3)


def test_shear_constant_matches_energy_curvature(copper):
    volume, shear = copper.volume_per_atom, 0.01
    sheared = make_copper(volume)
    sheared.set_cell(sheared.cell @ [[1, shear, 0], [0, 1, 0], [0, 0, 1]])
    excess = sheared.get_potential_energy() - copper.energy_per_atom

    expected = 2 * excess / (volume * shear**2) / units.GPa

    assert copper.elastic_constants.diagonal()[3:] == approx(expected, rel=0.02)


def test_phonons_match_frozen_waves(copper):
    def compute_frequency(axis):
        """At X, successive (100) planes move against each other."""
        atoms, step = make_copper(copper.volume_per_atom, cubic=True), 0.01
        atoms.positions[:, axis] += np.where(atoms.positions[:, 0] < 1, step, -step)
        stiffness = -atoms.get_forces()[0, axis] / step
        return (stiffness / atoms.get_masses()[0]) ** 0.5 * 1e3 * units.fs / (2 * np.pi)

    expected = [compute_frequency(axis) for axis in (1, 2, 0)]

    assert copper.phonons.special_points["G"] == approx(0, abs=0.02)
    assert copper.phonons.special_points["X"] == approx(expected, rel=0.01)


def test_defect_energies_match_cells_built_directly(copper):
    def compute_excess_energy(atoms):
        atoms.calc = EMT()
        BFGS(atoms, logfile=None).run(fmax=0.01)
        return atoms.get_potential_energy() - len(atoms) * copper.energy_per_atom

    slab = fcc111("Cu", (1, 1, 7), a=copper.lattice_parameters[0], vacuum=8)
    area = 2 * slab.cell.area(2) / units.m**2
    supercell = (make_copper(copper.volume_per_atom) * 4)[1:]

    energies = {name: surface.energy for name, surface in copper.surfaces.items()}

    assert energies["111"] == approx(compute_excess_energy(slab) / units.J / area, 0.01)
    assert energies["111"] < energies["100"] < energies["110"]
    assert copper.vacancy.energy == approx(compute_excess_energy(supercell), rel=0.02)


def test_diamond_111_has_shuffle_and_glide_terminations():
    slabs = _create_slabs(bulk("Si", a=5.43, cubic=True), (1, 1, 1))

    top_gaps = [np.diff(np.unique(s.positions[:, 2].round(3)))[-1] for s in slabs]
    assert sorted(top_gaps) == approx([2.351 / 3, 2.351], abs=0.01)


def test_dimer_matches_morse_closed_form():
    depth, length, steepness = 2.0, 1.1, 3.0
    calculator = MorsePotential(epsilon=depth, r0=length, rho0=steepness)
    dimer = Atoms("N2", [(0, 0, 0), (0.7, 0.7, 0.7)])
    stiffness = 2 * depth * (steepness / length) ** 2
    angular_frequency = (2 * stiffness / dimer.get_masses()[0]) ** 0.5 * units.second

    result = compute_properties(calculator, dimer)

    expected = angular_frequency / (2 * np.pi * units._c * 100)
    assert result.molecule.frequencies == approx([expected], rel=1e-3)
    assert result.molecule.bond_lengths == approx([length], rel=1e-4)
    assert result.volume_per_atom is None


def test_molecule_wrapped_in_periodic_box_becomes_whole():
    water = molecule("H2O", cell=[10, 10, 10], pbc=True)
    expected = water.get_all_distances()
    water.wrap()

    opened = open_vacuum_directions(water)

    assert not opened.pbc.any()
    assert opened.get_all_distances() == approx(expected)
    assert open_vacuum_directions(make_copper()).pbc.all()

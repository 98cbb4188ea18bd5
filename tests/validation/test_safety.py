"""Each safety check passes a sound potential, and finds a planted fault."""

from dataclasses import replace

import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential

from nnff.validation import dynamics
from nnff.validation.criteria import PhysicalBounds
from nnff.validation.scans import check_dimers, check_volume_scans, scan_volume
from nnff.validation.search import check_random_cells, iterate_twisted_molecules
from tests.samples import make_copper

BOUNDS = PhysicalBounds(np.array([29]), np.array([[2.1]]), np.array([-0.02]))


class VolumeWell(EMT):
    """EMT with a Gaussian well at 8 Å³/atom."""

    def __init__(self, depth):
        super().__init__()
        self.depth = depth

    def get_potential_energy(self, atoms=None, **_):
        offset = atoms.get_volume() / len(atoms) - 8
        well = self.depth * len(atoms) * np.exp(-2 * offset**2)
        return super().get_potential_energy(atoms) - well


@pytest.mark.parametrize(
    ("depth", "expected"), [(0, []), (0.8, ["a second minimum"]), (3, ["below"])]
)
def test_volume_scan_finds_planted_well(depth, expected):
    scan = scan_volume(VolumeWell(depth), make_copper(), "fcc Cu")

    failures = check_volume_scans([scan], BOUNDS).failures

    assert len(failures) == len(expected)
    for failure, text in zip(failures, expected, strict=True):
        assert text in failure.reason
        assert failure.atoms.get_volume() == pytest.approx(8, abs=0.6)


def test_second_minimum_is_allowed_for_element_seen_only_in_compounds():
    scan = scan_volume(VolumeWell(0.8), make_copper(), "fcc Cu")
    bounds = replace(BOUNDS, count_undetermined_atoms=lambda counts: counts[0] / 2)

    assert not check_volume_scans([scan], bounds).failures


def test_low_energy_is_allowed_for_undetermined_composition():
    bounds = replace(BOUNDS, count_undetermined_atoms=lambda counts: counts[0] / 2)

    assert BOUNDS.diagnose_energy(make_copper(), -100)
    assert not bounds.diagnose_energy(make_copper(), -100)


def test_dimer_check_finds_attraction_at_short_range():
    assert not check_dimers(MorsePotential(r0=2.5), BOUNDS).failures
    assert check_dimers(MorsePotential(r0=1.0), BOUNDS).failures


@pytest.mark.parametrize(("bond_length", "failure_count"), [(2.5, 0), (1.5, 1)])
def test_random_search_finds_collapse(bond_length, failure_count):
    calculator = MorsePotential(r0=bond_length, rho0=4, rcut1=1.5, rcut2=1.9)
    bounds = PhysicalBounds(np.array([29]), np.array([[2.1]]), np.array([-np.inf]))

    check, passed = check_random_cells(
        calculator, bounds, {29: 10.0}, 1, np.random.default_rng(3)
    )

    assert (len(check.failures), len(passed)) == (failure_count, 1 - failure_count)


def test_dynamics_check_finds_forces_that_are_not_gradient(monkeypatch):
    class ScaledForces(EMT):
        def get_forces(self, atoms=None):
            return -super().get_forces(atoms)

    def run_check(calculator):
        rng = np.random.default_rng(0)
        return dynamics.check_dynamics(calculator, [make_copper()], BOUNDS, 1000, rng)

    monkeypatch.setattr(dynamics, "STEP_COUNT", 20)
    monkeypatch.setattr(dynamics, "MIN_ATOM_COUNT", 8)

    assert not run_check(EMT()).failures
    assert "total energy" in run_check(ScaledForces()).failures[0].reason


def test_twisting_keeps_bond_lengths_and_skips_rings():
    ethanol = molecule("CH3CH2OH")
    is_bond = ethanol.get_all_distances() < 1.6

    twisted = list(iterate_twisted_molecules(ethanol))

    assert len(twisted) == 6  # three angles each about C-C and C-O
    for atoms in twisted:
        change = abs(atoms.get_all_distances() - ethanol.get_all_distances())
        assert change[is_bond].max() < 1e-9 and change.max() > 0.1
    assert not list(iterate_twisted_molecules(molecule("C6H6")))

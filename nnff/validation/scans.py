"""Searches for false minima along uniform scaling, and along a dimer's distance."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import BaseCalculator
from ase.data import chemical_symbols
from scipy.signal import find_peaks

from nnff.validation.cells import scale_structure
from nnff.validation.criteria import Check, Failure, PhysicalBounds
from nnff.validation.relaxation import compute_energy

# The lattice constant for a bond length of 1.
LATTICE_CONSTANTS = {
    "bcc": 2 / 3**0.5,
    "fcc": 2**0.5,
    "hcp": 1.0,
    "sc": 1.0,
    "diamond": 4 / 3**0.5,
}
SCALE_FACTORS = np.linspace(0.65, 1.3, 66)
ENERGY_WINDOW = 3.0  # eV/atom above the ground state, in which a minimum counts
MIN_WELL_DEPTH = 0.025  # eV/atom; kT at room temperature
DIMER_DISTANCE_RATIOS = np.linspace(0.25, 0.7, 19)  # of the shortest in training


@dataclass(frozen=True)
class VolumeScan:
    name: str  # such as "bcc Mo"
    atoms: Atoms  # at the scale factor 1
    volumes: np.ndarray  # (point_count,) Å³/atom, at each of SCALE_FACTORS
    energies: np.ndarray  # (point_count,) eV/atom

    def get_structure(self, index: int | np.integer) -> Atoms:
        return scale_structure(self.atoms, SCALE_FACTORS[index])


def scan_volume(calculator: BaseCalculator, crystal: Atoms, name: str) -> VolumeScan:
    energies = [
        compute_energy(calculator, scale_structure(crystal, factor))
        for factor in SCALE_FACTORS
    ]
    volumes = crystal.get_volume() * SCALE_FACTORS**3
    return VolumeScan(
        name, crystal.copy(), volumes / len(crystal), np.divide(energies, len(crystal))
    )


def create_lattice(symbol: str, lattice: str, bond_length: float) -> Atoms:
    return bulk(
        symbol,
        lattice,
        a=bond_length * LATTICE_CONSTANTS[lattice],
        covera=(8 / 3) ** 0.5 if lattice == "hcp" else None,
    )


def scan_lattices(
    calculator: BaseCalculator, symbol: str, bond_length: float
) -> list[VolumeScan]:
    return [
        scan_volume(
            calculator,
            create_lattice(symbol, lattice, bond_length),
            f"{lattice} {symbol}",
        )
        for lattice in LATTICE_CONSTANTS
    ]


def find_extra_minima(
    scan: VolumeScan, ground_energy: float, min_depth: float = MIN_WELL_DEPTH
) -> list[int]:
    """Return the indices of all minima in the window but the one nearest to scale 1."""
    walled = np.concatenate([[np.inf], scan.energies])  # a collapse is a minimum too
    indices = find_peaks(-walled, prominence=min_depth)[0] - 1
    indices = indices[scan.energies[indices] < ground_energy + ENERGY_WINDOW]
    return sorted(indices.tolist(), key=lambda index: abs(SCALE_FACTORS[index] - 1))[1:]


def check_volume_scans(scans: list[VolumeScan], bounds: PhysicalBounds) -> Check:
    """Fail on an energy below the bound, or on a second minimum.

    The latter is allowed in, say, the oxygen lattices of a model of molecules.
    """
    failures, name = [], "volume scans"
    for scan in scans:
        composition = scan.atoms.get_chemical_formula(empirical=True)
        ground_energy = min(
            other.energies.min()
            for other in scans
            if other.atoms.get_chemical_formula(empirical=True) == composition
        )
        reasons = {}
        if not bounds.is_unseen_element(scan.atoms):
            for index in find_extra_minima(scan, ground_energy):
                reasons[index] = "a second minimum"
        lowest = int(scan.energies.argmin())
        total_energy = scan.energies[lowest] * len(scan.atoms)
        if reason := bounds.diagnose_energy(scan.atoms, total_energy):
            reasons[lowest] = reason
        for index, reason in reasons.items():
            description = f"{scan.name} at {scan.volumes[index]:.2f} Å³/atom: {reason}"
            failures.append(Failure(name, description, scan.get_structure(index)))
    return Check(name, len(scans), tuple(failures))


def check_dimers(calculator: BaseCalculator, bounds: PhysicalBounds) -> Check:
    """Fail where two atoms attract far inside their shortest distance in training."""
    failures, name = [], "close contacts"
    symbols = [chemical_symbols[number] for number in bounds.atomic_numbers]
    pair_types = list(combinations_with_replacement(range(len(symbols)), 2))
    for first, second in pair_types:
        distances = DIMER_DISTANCE_RATIOS * bounds.min_distances[first, second]
        dimers = [
            Atoms([symbols[first], symbols[second]], [(0, 0, 0), (distance, 0, 0)])
            for distance in distances
        ]
        energies = [compute_energy(calculator, dimer) for dimer in dimers]
        if (rises := np.diff(energies)).max() > 0:
            index = rises.argmax()
            reason = (
                f"{symbols[first]}-{symbols[second]} attracts at "
                f"{distances[index]:.2f} Å"
            )
            failures.append(Failure(name, reason, dimers[index]))
    return Check(name, len(pair_types), tuple(failures))

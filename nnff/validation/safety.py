"""The safety checks of a model, with the bounds and cells that suit it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii

from nnff.calculator import Calculator
from nnff.model import Model
from nnff.models.guard import WARNING_SCORE
from nnff.validation.criteria import Check, PhysicalBounds
from nnff.validation.dynamics import check_dynamics
from nnff.validation.scans import (
    LATTICE_CONSTANTS,
    VolumeScan,
    check_dimers,
    check_volume_scans,
    create_lattice,
    scan_lattices,
    scan_volume,
)
from nnff.validation.search import check_random_cells, check_torsions

STEP_COUNT = 4  # calls of `report_progress`
BOND_LENGTH_FACTORS = np.linspace(0.75, 1.35, 13)
# In the hot dynamics, kT is the typical training force times this length, in Å.
THERMAL_LENGTH = 0.15
TEMPERATURE_RANGE = 600.0, 3500.0  # K


class SafetyReport(NamedTuple):
    checks: tuple[Check, ...]
    scans: tuple[VolumeScan, ...]


def create_bounds(model: Model) -> PhysicalBounds:
    architecture = model.architecture
    radii = covalent_radii[architecture.atomic_numbers]
    distances = architecture.min_pair_distances
    # Atoms that never bonded in training may do so elsewhere.
    distances = np.minimum(distances, np.add.outer(radii, radii))
    min_energies = np.full(len(radii), -np.inf)
    count_atoms = None
    if model.guard is not None:
        min_energies = architecture.reference_energies + model.guard.min_energies
        count_atoms = model.guard.count_undetermined_atoms
    return PhysicalBounds(
        architecture.atomic_numbers, distances, min_energies, count_atoms
    )


def check_safety(
    calculator: Calculator,
    structures: list[Atoms],
    trial_count: int,
    seed: int,
    report_progress: Callable[[], object],
) -> SafetyReport:
    """Search for holes, around the relaxed `structures` too, and run hot dynamics."""
    model, rng = calculator.model, np.random.default_rng(seed)
    bounds = create_bounds(model)
    scans_by_number = {
        int(number): scan_lattices(
            calculator, symbol, _find_bond_length(calculator, index)
        )
        for index, (number, symbol) in enumerate(
            zip(bounds.atomic_numbers, model.elements, strict=True)
        )
    }
    scans = [scan for group in scans_by_number.values() for scan in group]
    scans += [
        scan_volume(calculator, atoms, f"given {atoms.get_chemical_formula()}")
        for atoms in structures
        if atoms.pbc.all()
    ]
    checks = [check_volume_scans(scans, bounds), check_dimers(calculator, bounds)]
    report_progress()

    min_volumes = {
        number: min(scan.volumes[scan.energies.argmin()] for scan in group)
        for number, group in scans_by_number.items()
    }
    check, cells = check_random_cells(calculator, bounds, min_volumes, trial_count, rng)
    checks.append(check)
    report_progress()

    if molecules := [atoms for atoms in structures if not atoms.pbc.any()]:
        checks.append(check_torsions(calculator, molecules, bounds, WARNING_SCORE))
    report_progress()

    if not structures:
        cells += [scan.get_structure(scan.energies.argmin()) for scan in scans]
        structures = [min(cells, key=lambda cell: _compute_score(calculator, cell))]
    thermal_energy = THERMAL_LENGTH * model.architecture.energy_scale
    temperature = float(np.clip(thermal_energy / units.kB, *TEMPERATURE_RANGE))
    checks.append(check_dynamics(calculator, structures, bounds, temperature, rng))
    report_progress()
    return SafetyReport(tuple(checks), tuple(scans))


def _compute_score(calculator: Calculator, atoms: Atoms) -> float:
    return float(calculator.get_property("extrapolation_score", atoms).max())


def _find_bond_length(calculator: Calculator, element: int) -> float:
    """Return the bond length of the element's lattice that is nearest to the data."""
    model = calculator.model
    architecture, symbol = model.architecture, model.elements[element]
    bond_length = 2 * covalent_radii[architecture.atomic_numbers[element]]
    if np.isfinite(distance := architecture.min_pair_distances[element, element]):
        bond_length = max(bond_length, min(1.2 * distance, 2 * bond_length))
    return min(
        bond_length * BOND_LENGTH_FACTORS,
        key=lambda length: min(
            _compute_score(calculator, create_lattice(symbol, lattice, length))
            for lattice in LATTICE_CONSTANTS
        ),
    )

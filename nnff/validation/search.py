"""Searches for false minima by relaxing random cells and twisted molecules."""

from collections.abc import Iterator, Mapping

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from nnff.validation.criteria import Check, Failure, PhysicalBounds
from nnff.validation.molecules import iterate_rotors
from nnff.validation.relaxation import compute_energy, relax_structure

PRESSURES = 0.0, 20.0  # GPa
ATOM_COUNT_RANGE = 2, 8
MAX_FORCE = 0.02  # eV/Å
MAX_STEP_COUNT = 120
COLLAPSED_VOLUME_RATIO = 0.8  # of the element's densest lattice at zero pressure
TORSION_ANGLES = 120, 180, 240  # degrees
TORSION_ENERGY_TOLERANCE = 0.03  # eV


def create_random_cell(bounds: PhysicalBounds, rng: np.random.Generator) -> Atoms:
    """Return a dense cell of at most three elements, with no overlapping atoms."""
    atom_count = rng.integers(*ATOM_COUNT_RANGE, endpoint=True)
    numbers = rng.choice(rng.permutation(bounds.atomic_numbers)[:3], atom_count)
    atoms = Atoms(numbers, pbc=True)
    species = bounds.get_species(atoms)
    distance = bounds.min_distances[np.ix_(species, species)].mean()
    length = distance * (atom_count * rng.uniform(1.2, 2.5)) ** (1 / 3)
    while True:
        atoms.set_cell(length * (np.eye(3) + rng.uniform(-0.2, 0.2, (3, 3))))
        atoms.set_scaled_positions(rng.random((atom_count, 3)))
        if bounds.compute_min_distance_ratio(atoms) > 0.8:
            return atoms
        length *= 1.002


def check_random_cells(
    calculator: BaseCalculator,
    bounds: PhysicalBounds,
    min_volumes: Mapping[int, float],
    trial_count: int,
    rng: np.random.Generator,
) -> tuple[Check, list[Atoms]]:
    """Relax at each of PRESSURES in turn, then release the pressure.

    `min_volumes` has the Å³/atom of the densest lattice of each atomic number. Also
    return the relaxed structures that pass.
    """
    failures, passed, name = [], [], "random structures"
    for trial_index in range(trial_count):
        atoms = create_random_cell(bounds, rng)
        pressure = PRESSURES[trial_index % len(PRESSURES)]
        for stage_pressure in dict.fromkeys([pressure, 0.0]):
            atoms = relax_structure(
                calculator,
                atoms,
                pressure=stage_pressure,
                max_force=MAX_FORCE,
                max_step_count=MAX_STEP_COUNT,
            ).atoms
        reason = bounds.diagnose_structure(atoms) or _diagnose_volume(
            atoms, bounds, min_volumes
        )
        if reason:
            description = f"{atoms.get_chemical_formula()} from {pressure:g} GPa"
            failures.append(Failure(name, f"{description}: {reason}", atoms.copy()))
        else:
            passed.append(atoms.copy())
    return Check(name, trial_count, tuple(failures)), passed


def _diagnose_volume(
    atoms: Atoms, bounds: PhysicalBounds, min_volumes: Mapping[int, float]
) -> str:
    # A compound can be far denser than its elements.
    if len(set(atoms.numbers)) > 1 or bounds.is_unseen_element(atoms):
        return ""
    volume = atoms.get_volume() / len(atoms)
    if volume < COLLAPSED_VOLUME_RATIO * min_volumes.get(atoms.numbers[0], 0):
        return f"it stays collapsed at {volume:.2f} Å³/atom"
    return ""


def iterate_twisted_molecules(molecule: Atoms) -> Iterator[Atoms]:
    """Yield copies with one side of a bond, not in a ring, rotated about that bond."""
    for rotor in iterate_rotors(molecule):
        for angle in TORSION_ANGLES:
            yield rotor.rotate_fragment(molecule, angle)


def check_torsions(
    calculator: BaseCalculator,
    molecules: list[Atoms],
    bounds: PhysicalBounds,
    max_score: float,
) -> Check:
    """Fail on a conformer outside the training data that is below the relaxed molecule.

    `calculator` must have the property `extrapolation_score`.
    """
    failures, trial_count, name = [], 0, "torsions"
    for molecule in molecules:
        energy = compute_energy(calculator, molecule)
        for twisted in iterate_twisted_molecules(molecule):
            if bounds.compute_min_distance_ratio(twisted) < 0.7:
                continue
            trial_count += 1
            atoms = relax_structure(
                calculator, twisted, max_force=MAX_FORCE, max_step_count=MAX_STEP_COUNT
            ).atoms
            depth = energy - atoms.get_potential_energy()
            score = calculator.get_property("extrapolation_score", atoms).max()
            reason = bounds.diagnose_structure(atoms)
            if depth > TORSION_ENERGY_TOLERANCE and score > max_score:
                reason = f"a conformer outside the data is {depth:.2f} eV lower"
            if reason:
                description = f"{atoms.get_chemical_formula()}: {reason}"
                failures.append(Failure(name, description, atoms.copy()))
    return Check(name, trial_count, tuple(failures))

"""Candidate structures, from ASE's Langevin dynamics with the current model.

The distribution of positions does not depend on the masses, so all atoms get the same
mass, which allows a long timestep. Monte Carlo moves add what short dynamics cannot:
changes of the volume at a pressure, and exchanges of unlike atoms in an alloy.
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin

from nnff.active_learning.bonds import (
    NONMETALS,
    create_conformer,
    displace_molecule,
    find_covalent_bonds,
    is_molecule,
)
from nnff.active_learning.settings import LearningOptions
from nnff.calculator import Calculator
from nnff.data.neighbors import find_pairs
from nnff.errors import ExtrapolationWarning
from nnff.model import Model
from nnff.models.guard.blending import BlendingGuard
from nnff.validation.cells import open_vacuum_directions

ATOMIC_MASS = 12.0  # u
TIMESTEP_PER_BOND_LENGTH = 1.5  # fs/Å; short bonds are stiff
MAX_BOND_LENGTH = 3.0  # Å
FRICTION_PER_STEP = 0.03
STEPS_PER_CANDIDATE = 16
CANDIDATES_PER_WALKER = 24
# Sampling above the highest temperature covers the tails of its distribution.
SAMPLING_TEMPERATURE_FACTOR = 1.15
# A walker that changes phase or conformer is first heated to this factor, and then
# cools, each for the time of this many candidates.
ANNEALING_TEMPERATURE_FACTOR = 1.6
HEATING_LENGTH, COOLING_LENGTH = 9, 3
# A walker stops at this extrapolation score, beyond which dynamics is unphysical.
MAX_SCORE = 6.0
# The score saturates where atoms overlap. So a walker also stops at a force above both
# this multiple of the typical one in training, and this value in eV/Å.
MAX_FORCE_RATIO, MIN_FORCE_LIMIT = 15.0, 15.0
# A model of a few frames breaks covalent bonds without a high score. So its walkers
# also stop once the length of such a bond changes by this fraction.
MAX_BOND_STRAIN = 0.2
BROKEN_BOND_STRAIN = 0.6
# All walkers run again until there are this many candidates for each selected one.
CANDIDATES_PER_LABEL, MAX_PASS_COUNT = 8, 4
# By the Arrhenius law, a barrier that is crossed within a nanosecond is crossed within
# a few picoseconds at this multiple of the temperature.
DISSOCIATION_TEMPERATURE_FACTOR = 2.0
DISSOCIATION_WALKER_COUNT = 12
STRAIN_STD = 0.01  # of each component, in the cell of a walker
LOG_VOLUME_STEP = 0.12  # times atom_count^(-1/2)
VOLUME_RATIO_BOUNDS = 0.5, 1.5  # to the given cell; a vapor is not explored
SEED_DISPLACEMENT = 0.04  # of the shortest bond, as a std at 1000 K

Range = tuple[float, float]


class Walker(NamedTuple):
    temperature: float  # K
    pressure: float | None  # GPa; None keeps the volume of the given cell
    is_annealed: bool  # it also continues from its state in the previous round


class Trajectory(NamedTuple):
    candidates: list[Atoms]
    is_complete: bool  # or else it stopped early, with its last candidate


class WalkerLimits(NamedTuple):
    """A trajectory ends early beyond any of these."""

    max_score: float
    max_bond_strain: float
    max_force: float  # eV/Å; the frame that exceeds it is not a candidate


class Exploration(NamedTuple):
    candidates: list[Atoms]
    stopped_walker_count: int


def explore_structures(
    structures: list[Atoms],
    calculator: Calculator,
    options: LearningOptions,
    geometries: dict[str, list[Any]],
    keeps_bonds: bool,
    batch_size: int,
    rng: np.random.Generator,
) -> Exploration:
    """Run one round. `geometries` has the walkers that continue, and is updated."""
    limits = WalkerLimits(
        max_score=MAX_SCORE,
        max_bond_strain=MAX_BOND_STRAIN if keeps_bonds else np.inf,
        max_force=_choose_force_limit(calculator.model),
    )
    candidates: list[Atoms] = []
    stopped_count = pass_count = 0
    while (
        len(candidates) < CANDIDATES_PER_LABEL * batch_size
        and pass_count < MAX_PASS_COUNT
    ):
        pass_count += 1
        for structure_index, structure in enumerate(structures):
            walkers = plan_walkers(options.temperature, options.pressure, rng)
            for walker_index, walker in enumerate(walkers):
                key, start = f"{structure_index}.{walker_index}", structure.copy()
                if key in geometries:
                    start.cell, start.positions = geometries.pop(key)
                elif is_molecule(structure):
                    start = create_conformer(structure, rng)
                trajectory = run_walker(
                    structure, start, walker, calculator, limits, rng
                )
                candidates += trajectory.candidates
                last = candidates[-1]
                if not trajectory.is_complete:
                    stopped_count += 1
                elif walker.is_annealed and not _has_dissociated(structure, last):
                    geometries[key] = [last.cell.tolist(), last.positions.tolist()]
    return Exploration(candidates, stopped_count // pass_count)


def find_dissociation_paths(
    structures: list[Atoms],
    calculator: Calculator,
    temperature: float,
    rng: np.random.Generator,
) -> list[Atoms]:
    """Return the last frames of hot trajectories in which a molecule loses a bond.

    Their labels correct a barrier that is too low, and confirm a true one.
    """
    walker = Walker(DISSOCIATION_TEMPERATURE_FACTOR * temperature, None, False)
    limits = WalkerLimits(
        max_score=np.inf,
        max_bond_strain=BROKEN_BOND_STRAIN,
        max_force=_choose_force_limit(calculator.model),
    )
    frames = []
    for molecule in filter(is_molecule, structures):
        for _ in range(DISSOCIATION_WALKER_COUNT):
            start = create_conformer(molecule, rng)
            trajectory = run_walker(molecule, start, walker, calculator, limits, rng)
            if not trajectory.is_complete:
                frames += trajectory.candidates[-2:]
    return frames


def _choose_force_limit(model: Model) -> float:
    return max(MAX_FORCE_RATIO * model.architecture.energy_scale, MIN_FORCE_LIMIT)


def _has_dissociated(structure: Atoms, geometry: Atoms) -> bool:
    strain = find_covalent_bonds(structure).compute_max_strain(geometry)
    return strain > BROKEN_BOND_STRAIN and is_molecule(structure)


def plan_walkers(
    temperatures: Range, pressures: Range, rng: np.random.Generator
) -> list[Walker]:
    """Errors are largest at the highest temperature, so most walkers run there."""
    top = SAMPLING_TEMPERATURE_FACTOR * temperatures[1]
    low_pressure, high_pressure = pressures
    return [
        Walker(top, None, is_annealed=False),
        Walker(top, low_pressure, is_annealed=True),
        Walker(
            top,
            high_pressure if high_pressure > low_pressure else None,
            is_annealed=True,
        ),
        Walker(rng.uniform(*temperatures), rng.uniform(*pressures), is_annealed=False),
    ]


def create_exploring_calculator(model: Model, device: str) -> Calculator:
    """The guard's baseline keeps dynamics stable, but its margin would confine it."""
    guard = model.guard
    if isinstance(guard, BlendingGuard):
        guard = replace(guard, margins=np.zeros_like(guard.margins))
    return Calculator(replace(model, guard=guard), device, precision="float32")


def create_seed(
    structure: Atoms, temperature: float, rng: np.random.Generator
) -> Atoms:
    """Return a strained copy with random displacements, which needs no model."""
    amplitude = np.clip(temperature / 1000, 0.1, 1.5) ** 0.5
    if is_molecule(structure):
        return displace_molecule(create_conformer(structure, rng), amplitude, rng)
    atoms = structure.copy()
    if has_variable_cell(atoms):
        _strain_cell(atoms, rng)
    std = amplitude * SEED_DISPLACEMENT * _find_shortest_bond(atoms)
    noise = rng.normal(0, std, (len(atoms), 3)).clip(-2 * std, 2 * std)
    atoms.set_positions(atoms.positions + noise)  # applies the constraints
    return atoms


def has_variable_cell(atoms: Atoms) -> bool:
    return not atoms.constraints and bool(open_vacuum_directions(atoms).pbc.all())


def run_walker(
    structure: Atoms,
    start: Atoms,
    walker: Walker,
    calculator: Calculator,
    limits: WalkerLimits,
    rng: np.random.Generator,
) -> Trajectory:
    """Return copies of `structure` along a trajectory from the geometry `start`."""
    atoms, is_bulk = copy_geometry(structure, start), has_variable_cell(structure)
    if is_bulk:
        volume = (structure if walker.pressure is None else start).get_volume()
        scale = (volume / structure.get_volume()) ** (1 / 3)
        atoms.set_cell(scale * structure.cell.array, scale_atoms=True)
        _strain_cell(atoms, rng)
    atoms.set_masses(np.full(len(atoms), ATOMIC_MASS))
    atoms.calc = calculator
    momentum_std = np.sqrt(ATOMIC_MASS * units.kB * walker.temperature)
    atoms.set_momenta(rng.normal(0, momentum_std, (len(atoms), 3)))
    timestep = TIMESTEP_PER_BOND_LENGTH * _find_shortest_bond(structure) * units.fs
    dynamics = Langevin(
        atoms,
        timestep,
        temperature_K=walker.temperature,
        friction=FRICTION_PER_STEP / timestep,
        fixcm=False,
        rng=rng,
    )
    is_alloy = is_bulk and NONMETALS.isdisjoint(atoms.numbers.tolist())
    bonds = find_covalent_bonds(structure)

    candidates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExtrapolationWarning)
        for index in range(CANDIDATES_PER_WALKER):
            is_heated = walker.is_annealed and index < HEATING_LENGTH
            temperature = walker.temperature
            if is_heated:
                temperature *= (
                    ANNEALING_TEMPERATURE_FACTOR / SAMPLING_TEMPERATURE_FACTOR
                )
            dynamics.set_temperature(temperature_K=temperature)
            for step in range(STEPS_PER_CANDIDATE):
                if is_bulk and walker.pressure is not None and step % 4 == 0:
                    try_volume_move(atoms, structure, temperature, walker.pressure, rng)
                if is_alloy and step % 8 == 0:
                    _try_exchange_move(atoms, temperature, rng)
                previous_positions = atoms.get_positions()
                dynamics.step()
                if not abs(atoms.get_forces()).max() <= limits.max_force:
                    atoms.positions = previous_positions
                    candidates.append(copy_geometry(structure, atoms))
                    return Trajectory(candidates, is_complete=False)
                scores = calculator.get_property("extrapolation_score", atoms)
                if (
                    scores.max() > limits.max_score
                    or bonds.compute_max_strain(atoms) > limits.max_bond_strain
                ):
                    candidates.append(copy_geometry(structure, atoms))
                    return Trajectory(candidates, is_complete=False)
            if not walker.is_annealed or index >= HEATING_LENGTH + COOLING_LENGTH:
                candidates.append(copy_geometry(structure, atoms))
    return Trajectory(candidates, is_complete=True)


def copy_geometry(structure: Atoms, geometry: Atoms) -> Atoms:
    """Return `structure`, with its moments, charges and constraints, at `geometry`."""
    atoms = structure.copy()
    atoms.cell, atoms.positions = geometry.cell.array, geometry.positions
    return atoms


def _find_shortest_bond(atoms: Atoms) -> float:
    pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, MAX_BOND_LENGTH)
    return float(np.linalg.norm(pairs.vectors, axis=1).min(initial=MAX_BOND_LENGTH))


def _strain_cell(atoms: Atoms, rng: np.random.Generator) -> None:
    strain = np.triu(rng.normal(0, STRAIN_STD, (3, 3)))
    deformation = np.eye(3) + (strain + strain.T) / 2
    atoms.set_cell(atoms.cell.array @ deformation, scale_atoms=True)


def try_volume_move(
    atoms: Atoms,
    structure: Atoms,
    temperature: float,
    pressure: float,
    rng: np.random.Generator,
) -> None:
    """Accept by the change of E + P V - (N + 1) kT ln V, for a step in ln V."""
    log_ratio = rng.normal(0, LOG_VOLUME_STEP / len(atoms) ** 0.5)
    trial = atoms.copy()
    trial.set_cell(atoms.cell.array * np.exp(log_ratio / 3), scale_atoms=True)
    min_ratio, max_ratio = VOLUME_RATIO_BOUNDS
    if min_ratio < trial.get_volume() / structure.get_volume() < max_ratio:
        work = pressure * units.GPa * (trial.get_volume() - atoms.get_volume())
        work -= (len(atoms) + 1) * units.kB * temperature * log_ratio
        _apply_metropolis_rule(atoms, trial, work, temperature, rng)


def _try_exchange_move(
    atoms: Atoms, temperature: float, rng: np.random.Generator
) -> None:
    """Atoms exchange their positions, so each keeps its moment and charge."""
    first = rng.integers(len(atoms))
    if len(others := np.flatnonzero(atoms.numbers != atoms.numbers[first])):
        pair, trial = [first, rng.choice(others)], atoms.copy()
        trial.positions[pair] = atoms.positions[pair[::-1]]
        _apply_metropolis_rule(atoms, trial, 0.0, temperature, rng)


def _apply_metropolis_rule(
    atoms: Atoms,
    trial: Atoms,
    work: float,
    temperature: float,
    rng: np.random.Generator,
) -> None:
    """Move `atoms` to `trial` with the probability exp(-(ΔE + `work`) / kT)."""
    energy = atoms.get_potential_energy()
    change = atoms.calc.get_potential_energy(trial) - energy + work
    if change < units.kB * temperature * rng.exponential():
        atoms.cell, atoms.positions = trial.cell.array, trial.positions

"""The structures that `nnff learn` starts from, and the safety checks around them."""

import warnings

import numpy as np
from ase import Atoms

from nnff.active_learning.exploration import copy_geometry
from nnff.active_learning.labelling import remove_labels
from nnff.calculator import Calculator
from nnff.data.options import ReadOptions
from nnff.data.reading import Sources
from nnff.errors import ExtrapolationWarning, InputError
from nnff.graph.batches import BatchLoader
from nnff.model import Model
from nnff.validation.cells import open_vacuum_directions
from nnff.validation.criteria import Failure
from nnff.validation.dynamics import repeat_small_cell
from nnff.validation.relaxation import relax_structure
from nnff.validation.safety import check_safety, create_bounds
from nnff.validation.validate import (
    DEFAULT_TRIAL_COUNT,
    read_input_structures,
)

MIN_CELL_ATOM_COUNT = 8  # a smaller periodic cell has too few vibrations
REPAIR_SIZE_FRACTION = 0.75
MIN_DISTANCE_RATIO = 0.6  # to training's; closer pairs are beyond pseudopotentials
RELAXED_FORCE = 0.05  # eV/Å
PER_ATOM_INPUTS = ("initial_magmoms", "initial_charges")


def read_structures(sources: Sources, options: ReadOptions) -> list[Atoms]:
    dataset = read_input_structures(
        sources,
        options,
        remedy="Give one structure for each phase or molecule, and labelled frames as "
        "--data.",
    )
    loader = BatchLoader(dataset, np.array(dataset.elements), cutoff=1.0)
    loader.load_batch(range(len(dataset)))  # refuses overlapping atoms
    structures = []
    for frame in dataset:
        atoms = remove_labels(frame).to_atoms()
        atoms.set_array("momenta", None)
        # A total charge or spin, and most constraints, belong to the cell as given.
        is_repeatable = not atoms.constraints and not any(
            word in key.lower()
            for key in atoms.info
            for word in ("charge", "spin", "multiplicity")
        )
        if len(atoms) < MIN_CELL_ATOM_COUNT and is_repeatable:
            is_periodic = open_vacuum_directions(atoms).pbc
            pbc, atoms.pbc = atoms.pbc.copy(), is_periodic
            atoms = repeat_small_cell(atoms)
            atoms.pbc = pbc
        if len(atoms) < 2:
            raise InputError(
                f"{frame.source_location}: a single atom has no dynamics to learn "
                "from. Give a molecule, or a periodic cell."
            )
        structures.append(atoms)
    return structures


def find_safety_failures(
    model: Model, structures: list[Atoms], seed: int, device: str
) -> list[Failure]:
    """Run the safety checks of `nnff validate`."""
    calculator, relaxed = Calculator(model, device, precision="float32"), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExtrapolationWarning)
        for structure in structures:
            atoms = open_vacuum_directions(structure)
            atoms.set_constraint()
            relaxation = relax_structure(calculator, atoms, max_force=RELAXED_FORCE)
            relaxed.append(relaxation.atoms)
        report = check_safety(
            calculator, relaxed, DEFAULT_TRIAL_COUNT, seed, lambda: None
        )
    return [failure for check in report.checks for failure in check.failures]


def adapt_failure(
    failure: Failure, structures: list[Atoms], model: Model
) -> Atoms | None:
    """Return the failed structure as an input of the reference, if it can be one."""
    atoms = failure.atoms
    if create_bounds(model).compute_min_distance_ratio(atoms) < MIN_DISTANCE_RATIO:
        return None
    for structure in structures:
        if np.array_equal(structure.numbers, atoms.numbers):
            return copy_geometry(structure, atoms)
    # The moments and charges of another cell are unknown, and a code for molecules or
    # for crystals may not accept the other kind.
    has_inputs = any(each.has(name) for each in structures for name in PER_ATOM_INPUTS)
    if has_inputs or not any((each.pbc == atoms.pbc).all() for each in structures):
        return None
    # The reference's k-points suit cells of the given size.
    min_atom_count = int(REPAIR_SIZE_FRACTION * min(map(len, structures)))
    atoms = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    return repeat_small_cell(atoms, min_atom_count)

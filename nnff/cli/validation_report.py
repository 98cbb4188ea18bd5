"""The results of `nnff validate` as tables and as JSON."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from nnff.cli.formatting import format_table
from nnff.validation.properties import StructureProperties
from nnff.validation.validate import Validation

MAX_LISTED_FAILURES = 10
MAX_LISTED_BRANCHES = 6  # of the phonons at one point; otherwise the two extremes
MIN_ELASTIC_FRACTION = 0.01  # of the largest constant; smaller differences are omitted


class _Quantity(NamedTuple):
    name: str
    unit: str
    decimal_count: int
    value: float
    std: float | None = None


def encode_validation(validation: Validation, output: str) -> dict[str, Any]:
    return {
        "passed": validation.passed,
        "checks": [
            {
                "name": check.name,
                "trials": check.trial_count,
                "failures": [failure.reason for failure in check.failures],
            }
            for check in validation.checks
        ],
        "failed_structures": None if validation.passed else output,
        "structures": _encode_value(validation.structures),
    }


def _encode_value(value: Any) -> Any:
    if isinstance(value, Atoms):
        value = {
            name: value.todict()[name] for name in ("numbers", "positions", "pbc")
        } | {"cell": value.cell.array}
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_encode_value, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


def format_validation(validation: Validation, output: str) -> str:
    sections = list(map(_format_structure, validation.structures))
    rows = [
        [check.name, check.trial_count, len(check.failures)]
        for check in validation.checks
    ]
    sections.append(format_table(rows, ["Safety check", "trials", "failures"]))
    failures = validation.failures
    lines = [failure.reason for failure in failures[:MAX_LISTED_FAILURES]]
    if failures:
        lines.append(
            f"FAILED. {output} has these structures ({len(failures)} in all). Label "
            "them, add them to the training data, and train again."
        )
    else:
        lines.append("The model passed every safety check.")
    return "\n\n".join([*sections, "\n".join(lines)])


def _format_structure(properties: StructureProperties) -> str:
    headers = [properties.formula, "", "model", "± std"]
    expected = {}
    if properties.reference is not None:
        headers.append("reference")
        quantities = _iterate_quantities(properties.reference, properties)
        expected = {quantity.name: quantity.value for quantity in quantities}
    rows = []
    for name, unit, decimals, value, std in _iterate_quantities(properties, properties):
        numbers = [value, std, expected.get(name)][: len(headers) - 2]
        cells = ["" if each is None else f"{each:z.{decimals}f}" for each in numbers]
        rows.append([name, unit, *cells])
    lines = [format_table(rows, headers), *properties.notes]
    for source, result in ("model", properties), ("reference", properties.reference):
        defects = [result.vacancy, *result.surfaces.values()] if result else []
        if result and not all(each.is_converged for each in [result, *defects] if each):
            lines.append(f"A relaxation with the {source} did not converge.")
    return "\n".join(lines)


def _get_item(values: Any, index: Any) -> Any:
    return None if values is None else values[index]


def _iterate_quantities(
    result: StructureProperties, model_result: StructureProperties
) -> Iterator[_Quantity]:
    """`model_result` decides which elastic constants are listed."""
    yield _Quantity("Energy", "eV/atom", 4, result.energy_per_atom)
    if result.lattice_parameters is not None:
        yield from _iterate_bulk_quantities(result, model_result)
    if result.vacancy is not None:
        vacancy = result.vacancy
        yield _Quantity("Vacancy", "eV", 3, vacancy.energy, vacancy.energy_std)
    for name, surface in result.surfaces.items():
        yield _Quantity(
            f"Surface ({name})", "J/m²", 3, surface.energy, surface.energy_std
        )
    if (phonons := result.phonons) is not None:
        for point, frequencies in phonons.special_points.items():
            std = _get_item(phonons.special_points_std, point)
            branches = list(range(3 if point == "G" else 0, len(frequencies)))
            if len(branches) > MAX_LISTED_BRANCHES:
                branches = [branches[0], branches[-1]]
            for branch in branches:
                name = f"Phonon {point.replace('G', 'Γ')} {branch + 1}"
                yield _Quantity(
                    name, "THz", 2, frequencies[branch], _get_item(std, branch)
                )
    if (molecule := result.molecule) is not None:
        for index, bond in enumerate(molecule.bonds):
            name = "-".join(f"{result.atoms.symbols[atom]}{atom}" for atom in bond)
            std = _get_item(molecule.bond_lengths_std, index)
            yield _Quantity(f"Bond {name}", "Å", 4, molecule.bond_lengths[index], std)
        for index, frequency in enumerate(molecule.frequencies):
            std = _get_item(molecule.frequencies_std, index)
            yield _Quantity(f"Mode {index + 1}", "1/cm", 1, frequency, std)


def _iterate_bulk_quantities(result: Any, model_result: Any) -> Iterator[_Quantity]:
    yield _Quantity(
        "Volume", "Å³/atom", 3, result.volume_per_atom, result.volume_per_atom_std
    )
    lengths = result.lattice_parameters[:3]
    for index in np.sort(np.unique(lengths.round(4), return_index=True)[1]):
        yield _Quantity(f"Lattice constant {'abc'[index]}", "Å", 4, lengths[index])
    yield _Quantity(
        "Bulk modulus", "GPa", 1, result.bulk_modulus, result.bulk_modulus_std
    )
    constants = model_result.elastic_constants
    tolerance = MIN_ELASTIC_FRACTION * abs(constants).max()
    listed: dict[tuple[Any, ...], list[float]] = {}  # by the kind of constant
    for row, column in zip(*np.triu_indices(6), strict=True):
        earlier = listed.setdefault((row < 3, column < 3, row == column), [0.0])
        if min(abs(constants[row, column] - value) for value in earlier) > tolerance:
            earlier.append(constants[row, column])
            value = result.elastic_constants[row, column]
            std = _get_item(result.elastic_constants_std, (row, column))
            yield _Quantity(f"C{row + 1}{column + 1}", "GPa", 1, value, std)

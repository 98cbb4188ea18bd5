"""Choosing among the keys of one frame that could each be a label."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnff.data.checks import validate_array, validate_tensor
from nnff.data.labels.keys import LabelKey, parse_label_key
from nnff.data.source import QUANTITIES, LabelRequest

AGREEMENT_TOLERANCE = 1e-5  # copies of a label differ by the rounding of a text file
# Smearing separates an energy from its free energy by far less than this, in eV/atom.
MAX_ENTROPY_TERM = 0.25
_LABEL_QUANTITIES = {
    "energy": ("energy",),
    "forces": ("forces",),
    "stress": ("stress", "virial"),
}
_ASE_KEYS = ("energy", "free_energy", "forces", "stress")
Candidates = dict[str, LabelKey]


class Selection(NamedTuple):
    keys: dict[str, str]  # quantity -> the key that gives it
    ambiguous_keys: list[tuple[str, str]]  # (quantity, key)

    def describe_ambiguity(self) -> str:
        choices = [
            f"--{quantity}-key {' | '.join(sorted(names))}"
            for quantity in QUANTITIES
            if (names := [key for of, key in self.ambiguous_keys if of == quantity])
        ]
        return (
            "there is more than one set of labels, and nothing says which is the "
            f"reference. Choose with {', '.join(choices)} (the key none leaves a label "
            "out)."
        )


def select_keys(
    values: Mapping[str, Any],
    request: LabelRequest,
    atom_count: int,
    periodic_cell: Any,  # None for a frame that can have no stress
    source_location: str,
) -> Selection:
    """Return the user's keys, and for each other label the one that is unambiguous."""
    candidates = _find_candidates(values)
    selected = _match_named_keys(values, request)
    rejected_families = _find_rejected_families(candidates["energy"], selected, values)
    candidates["energy"] = _prefer_free_energy(candidates["energy"], values, atom_count)

    ambiguous = []
    for label, quantities in _LABEL_QUANTITIES.items():
        if label in request.disabled or not request.keys.keys().isdisjoint(quantities):
            continue
        keys = {name: key for q in quantities for name, key in candidates[q].items()}
        if not keys or (label == "stress" and periodic_cell is None):
            continue
        is_rejected = all(key.family in rejected_families for key in keys.values())
        if is_rejected or not _are_copies(keys, values, periodic_cell, source_location):
            ambiguous += [(key.quantity, name) for name, key in keys.items()]
        else:
            name, key = next(iter(keys.items()))
            selected[key.quantity] = name
    if ambiguous:
        # Sets that agree in this frame, as on an isolated atom, will differ in others.
        for quantity in ("energy", "forces"):
            is_automatic = quantity in selected and quantity not in request.keys
            if is_automatic and len(candidates[quantity]) > 1:
                ambiguous += [(quantity, name) for name in candidates[quantity]]
    return Selection(selected, ambiguous)


def _find_candidates(values: Mapping[str, Any]) -> dict[str, Candidates]:
    candidates: dict[str, Candidates] = {quantity: {} for quantity in QUANTITIES}
    # Among copies the first is used, and one that ASE wrote may have been rounded.
    for name in sorted(values, key=_ASE_KEYS.__contains__):
        key = parse_label_key(name)
        if key is None:
            continue
        # An invalid value under a plain name is an error, and otherwise no label.
        is_plain = not (key.family or key.is_gradient or name.lower() == "stresses")
        if is_plain or _has_label_type(values[name], key):
            candidates[key.quantity][name] = key

    force_families = {"", *(key.family for key in candidates["forces"].values())}
    for quantity in ("energy", "forces"):
        named = {n: k for n, k in candidates[quantity].items() if not k.is_abbreviation}
        if any(key.family in force_families for key in named.values()):
            candidates[quantity] = named
    return candidates


def _has_label_type(value: Any, key: LabelKey) -> bool:
    if key.is_abbreviation and key.quantity == "forces":
        return isinstance(value, np.ndarray) and value.ndim == 2
    if key.is_abbreviation:
        return isinstance(value, float | np.floating)
    return not isinstance(value, str | bool)


def _match_named_keys(
    values: Mapping[str, Any], request: LabelRequest
) -> dict[str, str]:
    selected = {}
    for quantity, key in request.keys.items():
        if matches := [name for name in values if name.lower() == key.lower()]:
            selected[quantity] = key if key in values else matches[0]
    return selected


def _find_rejected_families(
    energies: Candidates, selected: dict[str, str], values: Mapping[str, Any]
) -> set[str]:
    """A family whose energy differs from the one that the user named is a model's."""
    if "energy" not in selected:
        return set()
    reference = values[selected["energy"]]
    families = {
        k.family for n, k in energies.items() if not _agree(values[n], reference)
    }
    named_keys = filter(None, map(parse_label_key, selected.values()))
    return families - {key.family for key in named_keys}


def _prefer_free_energy(
    energies: Candidates, values: Mapping[str, Any], atom_count: int
) -> Candidates:
    """Drop each energy that has a free energy beside it, and the copies of it.

    With smearing, forces are the derivative of the free energy only. A free energy far
    from the energy was left by another calculation, so both remain candidates.
    """
    free_energies = {
        k.family: values[n] for n, k in energies.items() if k.is_free_energy
    }
    superseded = [
        values[name]
        for name, key in energies.items()
        if not key.is_free_energy
        and key.family in free_energies
        and _agree(
            values[name], free_energies[key.family], MAX_ENTROPY_TERM * atom_count
        )
    ]
    return {
        name: key
        for name, key in energies.items()
        if key.is_free_energy
        or not any(_agree(values[name], old) for old in superseded)
    }


def _agree(first: Any, second: Any, tolerance: float = AGREEMENT_TOLERANCE) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= tolerance
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            return bool(np.abs(np.subtract(first, second)).max() <= tolerance)
    except (TypeError, ValueError):  # not numbers, or of different shapes
        return False


def _are_copies(
    keys: Candidates, values: Mapping[str, Any], cell: Any, source_location: str
) -> bool:
    if len(keys) == 1:
        return True
    labels = []
    for name, key in keys.items():
        value = values[name]
        if key.quantity in ("stress", "virial"):
            value = validate_tensor(value, name, source_location)
        if key.quantity == "virial":
            cell = validate_array(cell, (3, 3), "the cell", source_location)
            value = -value / (abs(np.linalg.det(cell)) or np.inf)
        labels.append(value)
    return all(_agree(labels[0], label) for label in labels[1:])

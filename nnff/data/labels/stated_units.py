"""Units that a frame states, by a key (`energy_unit`) or in a name (`energy_Ha`)."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from nnff.data.labels.keys import parse_label_key
from nnff.data.units import Units, classify_units, parse_unit
from nnff.errors import InputError

_LENGTH_SUBJECT = re.compile(
    r"r|xyz|length|distance|pos(itions?)?|coord(inate)?s?|cell|lattice|geometry"
)
_SUBJECT_ALIASES = {
    **dict.fromkeys(("e", "ener", "energies"), "energy"),
    **dict.fromkeys(("f", "frc"), "forces"),
    "pressure": "stress",
}
_UNIT_LIST_KEY = re.compile(r"units?(?:[-_. ]?(?:system|style))?|atomic_units")


@lru_cache(maxsize=1024)
def get_unit_subject(name: str) -> str | None:
    """Return "energy" for `energy-unit`, "" for `units`, and None for any other key."""
    name = name.lower()
    if _UNIT_LIST_KEY.fullmatch(name):
        return ""
    match = re.fullmatch(r"(.+?)[-_. ]?units?|units?[-_. ](?:of[-_ ])?(.+)", name)
    if match is None or re.fullmatch("unit.cell", name):
        return None
    subject = match[1] or match[2]
    subject = _SUBJECT_ALIASES.get(subject, subject)
    is_known = _LENGTH_SUBJECT.fullmatch(subject) or parse_label_key(subject)
    return subject if is_known else None


def find_stated_factors(
    info: Mapping[str, Any], selected_keys: Mapping[str, str], source_location: str
) -> dict[str, float]:
    """Return the factor to eV and Å of the length and of each selected label."""
    expressions: dict[str, Any] = {}  # subject -> unit
    factors: dict[str, float] = {}
    for name, value in info.items():
        subject = get_unit_subject(name)
        if name.lower() == "atomic_units" and value is True:
            value = "atomic"
        if subject:
            expressions[subject] = value
        elif subject == "" and isinstance(value, dict):
            expressions.update({str(key).lower(): unit for key, unit in value.items()})
        elif subject == "" and isinstance(value, str):
            listed_factors = classify_units(value)
            # A `unit` that is no unit of measure may be a monomer or a formula unit.
            if listed_factors is None and name.lower() != "unit":
                raise InputError(
                    f"{source_location}: {name}={value[:40]!r} is not a list of known "
                    'units. Write it like units="hartree,bohr", or remove the key.'
                )
            factors.update(listed_factors or {})

    for subject, expression in expressions.items():
        if _LENGTH_SUBJECT.fullmatch(subject):
            factor = parse_unit(str(expression), "length", source_location)
            if factors.setdefault("length", factor) != factor:
                raise InputError(
                    f"{source_location}: the stated units of length differ. Convert "
                    "the positions and the cell to one unit."
                )
    for quantity, name in selected_keys.items():
        expression = _find_label_unit(quantity, name, expressions)
        if expression is not None:
            factors[quantity] = parse_unit(str(expression), quantity, source_location)
    return factors


def resolve_units(
    stated: dict[str, float],
    user_units: Units | None,
    quantities: Mapping[str, str],
    source_location: str,
) -> Units:
    """Complete the `stated` factors from the user's units, or else from eV and Å."""
    if user_units is None:
        _check_units_are_complete(stated, quantities, source_location)
    defaults = user_units or Units(1.0, 1.0)
    energy = stated.get("energy", defaults.energy)
    length = stated.get("length", defaults.length)
    stress = stated.get("stress", defaults.stress)
    if "virial" in quantities:
        stress = stated.get("virial", energy) / length**3
    return Units(energy, length, stated.get("forces", defaults.forces), stress)


def _find_label_unit(quantity: str, name: str, expressions: Mapping[str, Any]) -> Any:
    key = parse_label_key(name)
    if key and key.unit:
        return key.unit
    if name.lower() in expressions:
        return expressions[name.lower()]
    for family in (key.family if key else "", ""):
        for subject, expression in expressions.items():
            subject_key = parse_label_key(subject)
            if subject_key and subject_key[:2] == (quantity, family):
                return expression
    return None


def _check_units_are_complete(
    stated: dict[str, float], quantities: Mapping[str, str], source_location: str
) -> None:
    """Beside energies in hartree, forces may be per Å or per bohr, or even in eV/Å."""
    converted = [q for q, factor in stated.items() if factor != 1 and q != "stress"]
    if not converted or {"energy", "length"} <= stated.keys():
        return
    known = {*stated, "virial"} if "energy" in stated else set(stated)
    for quantity in quantities:
        if quantity not in known:
            raise InputError(
                f"{source_location}: the frame states a unit of {converted[0]} other "
                f"than eV and Å, but no unit of {quantity}. Add the key "
                f"{quantity}_unit, or give all units, as in --units "
                "hartree,angstrom,hartree/bohr."
            )

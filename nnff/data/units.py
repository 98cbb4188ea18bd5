"""Unit expressions such as `kcal/mol/Ang`, and the conversion of frames to eV and Å."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ase import units as ase_units

from nnff.data.frames import Frame
from nnff.errors import InputError

# The powers of energy and of length in each quantity.
DIMENSIONS = {
    "energy": (1, 0),
    "length": (0, 1),
    "forces": (1, -1),
    "stress": (1, -3),
    "virial": (1, 0),
}
_FACTORS = {
    "energy": {
        "ev electronvolt": 1.0,
        "mev": 1e-3,
        "hartree ha eh e_h": ase_units.Hartree,
        "rydberg ry ryd": ase_units.Rydberg,
        "kcal kilocalorie": ase_units.kcal / ase_units.mol,
        "kj kilojoule": ase_units.kJ / ase_units.mol,
    },
    "length": {
        "angstrom ang aa a å ångström": 1.0,
        "bohr a0 a_0": ase_units.Bohr,
        "nm nanometer": 10.0,
        "pm": 0.01,
    },
    "stress": {
        "tpa": 1e3 * ase_units.GPa,
        "gpa": ase_units.GPa,
        "mpa": 1e6 * ase_units.Pascal,
        "pa": ase_units.Pascal,
        "kbar kb": 1e3 * ase_units.bar,
        "bar": ase_units.bar,
        "atm": 101325 * ase_units.Pascal,
    },
}
_BASE_UNITS = {
    name: (factor, DIMENSIONS[quantity])
    for quantity, factors in _FACTORS.items()
    for names, factor in factors.items()
    for name in names.split()
} | dict.fromkeys(("mol", "mole"), (1.0, (0, 0)))  # kcal and kJ are always per mole
_TERM = re.compile(
    rf"[\s*·]*(/|per)?\s*({'|'.join(sorted(_BASE_UNITS, key=len, reverse=True))})s?"
    r"(?:\^|\*\*)?(-?[1-3])?"
)
_ATOMIC_UNITS = ("au", "a.u.", "atomic")
_UNIT_SYSTEMS = {
    "metal": "eV,angstrom",
    "real": "kcal/mol,angstrom",
    **dict.fromkeys(_ATOMIC_UNITS, "hartree,bohr"),
}


class Units(NamedTuple):
    """Factors that convert to eV and Å. Those that are None follow from the others."""

    energy: float
    length: float
    forces: float | None = None
    stress: float | None = None

    @property
    def is_identity(self) -> bool:
        return all(factor in (1, None) for factor in self)

    def convert_frame(self, frame: Frame) -> Frame:
        """Return in eV and Å a frame whose values are in these units."""
        if self.is_identity:
            return frame
        factors = {
            "positions": self.length,
            "cell": self.length,
            "energy": self.energy,
            "forces": self.forces or self.energy / self.length,
            "stress": self.stress or self.energy / self.length**3,
        }
        converted = {
            name: value * factor
            for name, factor in factors.items()
            if (value := getattr(frame, name)) is not None
        }
        return replace(frame, **converted)


@lru_cache(maxsize=256)
def find_unit_factor(expression: str, quantity: str) -> float | None:
    """Return the factor to eV and Å, or None if this is no unit of `quantity`."""
    text = re.sub(r"[()\[\]]", "", expression).strip().lower().replace("³", "3")
    text = re.sub(r"(?<=/) *a\.?u\b\.?", "bohr", text)  # as in Ry/au
    if text in _ATOMIC_UNITS:
        energy_power, length_power = DIMENSIONS[quantity]
        return ase_units.Hartree**energy_power * ase_units.Bohr**length_power
    factor, energy_power, length_power, offset = 1.0, 0, 0, 0
    is_denominator = False
    while len(text) < 80 and (term := _TERM.match(text, offset)):
        is_denominator |= term[1] is not None  # as in kcal/(mol Å)
        power = int(term[3] or 1)
        if is_denominator:
            power = -abs(power)
        base_factor, dimension = _BASE_UNITS[term[2]]
        factor *= base_factor**power
        energy_power += power * dimension[0]
        length_power += power * dimension[1]
        offset = term.end()
    is_valid = (energy_power, length_power) == DIMENSIONS[quantity]
    return factor if is_valid and offset == len(text) else None


def parse_unit(expression: str, quantity: str, source_location: str) -> float:
    """Return the factor of a unit that a file states."""
    factor = find_unit_factor(expression, quantity)
    if factor is None:
        raise InputError(
            f"{source_location}: the stated unit {expression[:40]!r} is not a known "
            f"unit of {quantity}. Write it like eV, hartree/bohr or GPa."
        )
    return factor


def classify_units(text: str) -> dict[str, float] | None:
    """Return the factors of a list of units by quantity, or None if one is unknown."""
    factors: dict[str, float] = {}
    for word in re.findall(r"[^\s,;]+", _UNIT_SYSTEMS.get(text.strip().lower(), text)):
        matches = {
            quantity: factor
            for quantity in Units._fields
            if (factor := find_unit_factor(word, quantity)) is not None
        }
        if len(matches) != 1 or matches.keys() <= factors.keys():
            return None
        factors.update(matches)
    return factors


def parse_units_option(text: str) -> Units:
    factors = classify_units(text)
    if factors is None or not {"energy", "length"} <= factors.keys():
        raise InputError(
            f"--units {text}: give one of eV, meV, hartree, rydberg, kcal/mol or "
            "kJ/mol and one of angstrom, bohr or nm, as in --units hartree,bohr. Units "
            "of force and stress may follow: --units hartree,angstrom,hartree/bohr,GPa."
        )
    return Units(**factors)


def make_missing_units_error(source_name: str) -> InputError:
    return InputError(
        f"{source_name}: the file does not state its units. Give them, as in "
        "--units hartree,bohr or --units eV,angstrom."
    )

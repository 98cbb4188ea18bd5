"""The usual mistakes of sign and unit, and the slope of the labels that each causes."""

from collections.abc import Mapping

import numpy as np
from ase import units

from nnff.training.data_checks.surrogate import SurrogatePredictions

MAX_CAUSE_MISMATCH = 1.6  # factor between a measured slope and that of a known cause

ENERGY_UNITS = {
    "hartree": units.Hartree,
    "rydberg": units.Rydberg,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "meV": 1e-3,
}
FORCE_UNITS = {
    "hartree/bohr": units.Hartree / units.Bohr,
    "rydberg/bohr": units.Rydberg / units.Bohr,
    "eV/bohr": 1 / units.Bohr,
    "kJ/mol/nm": units.kJ / units.mol / units.nm,
} | {f"{name}/Å": value for name, value in ENERGY_UNITS.items()}
STRESS_UNITS = {
    "GPa": units.GPa,
    "kbar": 1e3 * units.bar,
    "bar": units.bar,
    "hartree/bohr³": units.Hartree / units.Bohr**3,
    "rydberg/bohr³": units.Rydberg / units.Bohr**3,
}


def list_force_causes() -> dict[str, float]:
    causes = {"the forces are gradients, with the opposite sign (multiply by -1)": -1.0}
    for name, unit in FORCE_UNITS.items():
        causes[f"the forces are in {name} (multiply by {unit:.5g})"] = unit
        causes[f"the forces are gradients in {name} (multiply by {-unit:.5g})"] = -unit
    return causes | {
        "the energies are in hartree and the forces in hartree/bohr": 1 / units.Bohr,
        "the positions are in bohr": units.Bohr,
    }


def list_energy_causes(frames: SurrogatePredictions) -> dict[str, float]:
    causes = {
        f"the energies are in {name} (multiply by {unit:.5g})": 1 / unit
        for name, unit in ENERGY_UNITS.items()
    }
    return causes | {
        "the energies have the opposite sign (multiply by -1)": -1.0,
        "the energies are per atom": 1 / float(np.median(frames.atom_counts)),
    }


def list_shared_causes() -> dict[str, float]:
    """Return the slopes of the stress, where energies and forces agree."""
    return {
        f"the energies are in {name} and the forces in {name}/Å": unit
        for name, unit in ENERGY_UNITS.items()
    }


def list_stress_causes(frames: SurrogatePredictions) -> dict[str, float]:
    causes = {"the stresses have the opposite sign (multiply by -1)": -1.0}
    for name, unit in STRESS_UNITS.items():
        causes[f"the stresses are in {name} (multiply by {unit:.5g})"] = 1 / unit
        causes[f"they are pressures in {name} (multiply by {-unit:.5g})"] = -1 / unit
    causes["they are virials in eV (give --virial-key)"] = -float(
        np.median(frames.volumes)
    )
    return causes


def describe_causes(
    slope: float, causes: Mapping[str, float], max_mismatch: float = MAX_CAUSE_MISMATCH
) -> str:
    mismatches = {
        cause: max(slope / expected, expected / slope)
        for cause, expected in causes.items()
        if slope * expected > 0
    }
    likely = sorted(mismatches, key=mismatches.__getitem__)[:3]
    likely = [cause for cause in likely if mismatches[cause] < max_mismatch]
    return f"Probably {', or '.join(likely)}. " if likely else ""

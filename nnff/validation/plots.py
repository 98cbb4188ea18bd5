"""One figure for a whole validation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from nnff.evaluation.plots import create_figure, draw_legend
from nnff.storage.files import PathLike
from nnff.validation.properties import StructureProperties
from nnff.validation.scans import ENERGY_WINDOW, VolumeScan

MAX_SCAN_PANEL_COUNT = 4
MAX_STRUCTURE_COUNT = 3
STYLES: dict[str, dict[str, Any]] = {
    "model": {"color": "C0"},
    "reference": {"color": "black", "linestyle": "--", "linewidth": 1},
}


def draw_validation(
    scans: tuple[VolumeScan, ...],
    structures: tuple[StructureProperties, ...],
    path: PathLike,
) -> None:
    """Draw the volume scans of each composition, then each structure's properties."""
    scans_by_formula = defaultdict(list)
    for scan in scans:
        scans_by_formula[scan.atoms.get_chemical_formula(empirical=True)].append(scan)
    painters: list[Callable[[Any], None]] = [
        partial(_draw_scans, scans=group)
        for group in list(scans_by_formula.values())[:MAX_SCAN_PANEL_COUNT]
    ]
    for properties in structures[:MAX_STRUCTURE_COUNT]:
        for value, draw_panel in (
            (properties.equation_of_state, _draw_equation_of_state),
            (properties.phonons, _draw_phonons),
            (properties.surfaces, _draw_surfaces),
            (properties.molecule, _draw_frequencies),
        ):
            if value:
                painters.append(partial(draw_panel, properties=properties))
    column_count = 2 if len(painters) == 4 else 3
    with create_figure(path, len(painters), column_count) as panels:
        for paint, axes in zip(painters, panels, strict=False):
            paint(axes)
            draw_legend(axes, ncols=3)


def _iterate_sources(properties: StructureProperties) -> Iterator[tuple[str, Any]]:
    yield "model", properties
    if properties.reference is not None:
        yield "reference", properties.reference


def _draw_scans(axes: Any, scans: list[VolumeScan]) -> None:
    ground_energy = min(scan.energies.min() for scan in scans)
    for scan in scans:
        axes.plot(scan.volumes, scan.energies - ground_energy, label=scan.name)
    axes.set(xlabel="Volume (Å³/atom)", ylabel="Energy above the lowest (eV/atom)")
    axes.set(ylim=(-0.1, ENERGY_WINDOW + 1), xlim=(0, 1.2 * scans[0].volumes[-1]))


def _draw_equation_of_state(axes: Any, properties: StructureProperties) -> None:
    for source, values in _iterate_sources(properties):
        curve = values.equation_of_state
        axes.plot(curve.volumes, 1000 * curve.energies, label=source, **STYLES[source])
        if curve.energies_std is not None:
            band = 1000 * (curve.energies + np.outer([-2, 2], curve.energies_std))
            axes.fill_between(curve.volumes, *band, alpha=0.3, label="± 2 std")
    axes.set_xlabel(f"Volume of {properties.formula} (Å³/atom)")
    axes.set_ylabel("Energy (meV/atom)")


def _draw_phonons(axes: Any, properties: StructureProperties) -> None:
    for source, values in _iterate_sources(properties):
        if (phonons := values.phonons) is not None:
            lines = axes.plot(
                phonons.path_coordinates, phonons.path_frequencies, **STYLES[source]
            )
            lines[0].set_label(source)
    assert properties.phonons is not None
    ticks: dict[float, list[str]] = defaultdict(list)  # the path jumps where two meet
    for coordinate, name in properties.phonons.path_labels:
        ticks[coordinate].append(name.replace("G", "Γ"))
    axes.set_xticks(list(ticks), ["|".join(names) for names in ticks.values()])
    axes.set(xlim=(0, 1), ylabel=f"Phonons of {properties.formula} (THz)")
    axes.grid(axis="x")
    axes.axhline(0, color="gray", linewidth=0.7)


def _draw_surfaces(axes: Any, properties: StructureProperties) -> None:
    for (source, values), marker in zip(
        _iterate_sources(properties), "ox", strict=False
    ):
        surfaces = values.surfaces.values()
        axes.errorbar(
            [f"({name})" for name in values.surfaces],
            [surface.energy for surface in surfaces],
            [2 * (surface.energy_std or 0) for surface in surfaces],
            fmt=marker,
            color=STYLES[source]["color"],
            label=source,
        )
    axes.margins(0.2)
    axes.set_ylabel(f"Surface energy of {properties.formula} (J/m²)")


def _draw_frequencies(axes: Any, properties: StructureProperties) -> None:
    for (source, values), marker in zip(
        _iterate_sources(properties), ".x", strict=False
    ):
        molecule = values.molecule
        axes.errorbar(
            np.arange(len(molecule.frequencies)) + 1,
            molecule.frequencies,
            None if molecule.frequencies_std is None else 2 * molecule.frequencies_std,
            fmt=marker,
            color=STYLES[source]["color"],
            label=source,
        )
    axes.set(xlabel=f"Mode of {properties.formula}", ylabel="Frequency (1/cm)")

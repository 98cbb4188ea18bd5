"""The phonon dispersion of a relaxed crystal, by finite displacements."""

from dataclasses import dataclass
from tempfile import TemporaryDirectory

import ase.phonons
import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator

from nnff.validation.cells import get_repeats
from nnff.validation.ensemble import Ensemble, compute_std

TERAHERTZ = units._hplanck * 1e12 * units.J  # eV
DISPLACEMENT = 0.01  # Å
MIN_SUPERCELL_HEIGHT = 12.0  # Å
PATH_POINT_COUNT = 150


@dataclass(frozen=True)
class Phonons:
    """Frequencies in THz, ascending at each point. A negative one is imaginary."""

    special_points: dict[str, np.ndarray]  # name -> (branch_count,)
    special_points_std: dict[str, np.ndarray] | None
    path_coordinates: np.ndarray  # (point_count,) from 0 to 1 along the band path
    path_frequencies: np.ndarray  # (point_count, branch_count)
    path_labels: list[tuple[float, str]]  # coordinate and name of each special point


def compute_phonons(
    calculator: BaseCalculator, primitive: Atoms, ensemble: Ensemble | None = None
) -> Phonons:
    # With even repeats the points on the zone boundary are exact.
    repeats = 2 * get_repeats(primitive, MIN_SUPERCELL_HEIGHT / 2)
    path = primitive.cell.bandpath(npoints=PATH_POINT_COUNT)
    names = list(path.special_points)

    def compute_frequencies(
        calculator: BaseCalculator, wave_vectors: np.ndarray
    ) -> np.ndarray:
        with TemporaryDirectory() as cache_directory:
            phonons = ase.phonons.Phonons(
                primitive,
                calculator,
                supercell=tuple(repeats.tolist()),
                delta=DISPLACEMENT,
                name=cache_directory,
                use_mean_minimum_images=True,
            )
            phonons.run()
            phonons.read(acoustic=True)
        return phonons.band_structure(wave_vectors, verbose=False) / TERAHERTZ

    special_vectors = np.array(list(path.special_points.values()))
    frequencies = compute_frequencies(
        calculator, np.vstack([special_vectors, path.kpts])
    )
    std = compute_std(
        ensemble, lambda member: compute_frequencies(member, special_vectors)
    )
    coordinates, label_coordinates, labels = path.get_linear_kpoint_axis()
    return Phonons(
        special_points=dict(zip(names, frequencies, strict=False)),
        special_points_std=None if std is None else dict(zip(names, std, strict=True)),
        path_coordinates=coordinates / coordinates[-1],
        path_frequencies=frequencies[len(names) :],
        path_labels=list(zip(label_coordinates / coordinates[-1], labels, strict=True)),
    )

"""Detects energies that cannot have the same zero."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols
from scipy.spatial.distance import cdist

from nnff.data.composition import fit_reference_energies
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.training.data_checks.energy_mixture import fit_mixtures
from nnff.training.data_checks.messages import create_refusal, describe_frames
from nnff.training.data_checks.surrogate import SurrogatePredictions

# Two frames of dissimilarity d differ by at most MIN_OFFSET + MAX_ENERGY_SLOPE · d per
# atom. The largest slope measured in DFT data of metals, oxides and molecules is 9 eV.
MIN_OFFSET, MAX_ENERGY_SLOPE = 0.03, 15.0  # eV/atom
MIN_GROUP_SIZE, MIN_GROUP_FRACTION = 3, 0.04  # fewer frames are treated as outliers
MAX_GROUP_SPREAD = 0.25  # median absolute residual within a group, over the offset
MIN_SEPARATION = 6.0  # of interleaved groups, in standard deviations within a group
MAX_TREND_COUNT, FRAMES_PER_TREND = 4, 10  # principal components of the descriptors
MIN_INTERLEAVING = 0.5  # fraction of the cross-group nearest neighbors of random groups
BINDING_ENERGY_BOUNDS = -1.0, 15.0  # eV/atom; the cohesive energy of W is 8.9


class Groups(NamedTuple):
    is_first: np.ndarray
    is_second: np.ndarray
    residuals: np.ndarray  # eV/atom, in which the groups differ


def describe_energy_zeros(dataset: Dataset, sample: SurrogatePredictions) -> str:
    """Name two groups of frames with different energy zeros, or return ""."""
    frames = sample.select_frames(~np.isnan(sample.energies))
    min_size = max(MIN_GROUP_SIZE, MIN_GROUP_FRACTION * len(frames.indices))
    if len(frames.indices) < 2 * min_size:
        return ""
    _, raw = fit_reference_energies(frames.compositions, frames.energies)
    _, corrected = fit_reference_energies(
        frames.compositions, frames.energies - frames.predicted_energies
    )
    groups = _find_interleaved_groups(frames, corrected, min_size)
    groups = groups or _find_distant_groups(frames, raw, corrected, min_size)
    if groups is None:
        return ""
    minority, majority = sorted(
        [groups.is_first, groups.is_second], key=np.count_nonzero
    )
    offset = np.median(groups.residuals[minority]) - np.median(
        groups.residuals[majority]
    )
    return (
        f"The energies are inconsistent: groups of frames have different energy zeros. "
        f"Those of {describe_frames(dataset, frames.indices[minority])} have an offset "
        f"of {offset:+.3g} eV/atom from those of similar structures in "
        f"{describe_frames(dataset, frames.indices[majority])}. They probably come "
        "from other DFT settings. Recompute, shift or remove one group, or give "
        "--energy-weight 0."
    )


def _find_distant_groups(
    frames: SurrogatePredictions,
    raw: np.ndarray,
    corrected: np.ndarray,
    min_size: float,
) -> Groups | None:
    """Return groups whose offset exceeds what their structures can explain.

    It must do so both in the `raw` energies and in those `corrected` by the surrogate.
    """
    tolerances = MIN_OFFSET + MAX_ENERGY_SLOPE * frames.compute_distances()
    differences = np.minimum(raw[:, None] - raw, corrected[:, None] - corrected)
    is_above = differences > tolerances
    # One or two outliers contradict all other frames, but do not make those a group.
    is_high = is_above.sum(axis=1) >= MIN_GROUP_SIZE
    is_low = is_above.sum(axis=0) >= MIN_GROUP_SIZE
    if not (is_high.any() and is_low.any()):
        return None
    is_unassigned = ~is_high & ~is_low
    # With three or more zeros, the intermediate groups are in both masks.
    is_high, is_low = is_high & ~is_low, is_low & ~is_high
    if min(is_high.sum(), is_low.sum()) < min_size:
        return None
    offset = np.median(raw[is_high]) - np.median(raw[is_low])
    for mask in is_high, is_low:
        spreads = [
            np.median(
                abs(fit_reference_energies(frames.compositions[mask], values[mask])[1])
            )
            for values in (raw, corrected)
        ]
        if min(spreads) > MAX_GROUP_SPREAD * offset:
            return None
    # Frames with few similar frames in the other group join the nearer group.
    residuals = min(
        raw, corrected, key=lambda values: values[is_high].std() + values[is_low].std()
    )
    midpoint = (np.median(residuals[is_high]) + np.median(residuals[is_low])) / 2
    is_high |= is_unassigned & (residuals > midpoint)
    is_low |= is_unassigned & (residuals <= midpoint)
    return Groups(is_high, is_low, residuals)


def _find_interleaved_groups(
    frames: SurrogatePredictions, corrected: np.ndarray, min_size: float
) -> Groups | None:
    """Return groups that differ in energy, but in no structural feature."""
    # The surrogate's error is a smooth function of the structure; remove its trend.
    centered = frames.descriptors - frames.descriptors.mean(axis=0)
    trend_count = min(MAX_TREND_COUNT, len(corrected) // FRAMES_PER_TREND)
    components = np.linalg.svd(centered, full_matrices=False).U[:, :trend_count]
    trends = np.column_stack([components, frames.predicted_energies])
    if len(corrected) < FRAMES_PER_TREND:
        trends = trends[:, :0]
    mixtures = fit_mixtures(
        corrected, frames.compositions, trends, frames.indices, min_size
    )
    mixture = max(mixtures, key=lambda mixture: mixture.separation, default=None)
    if mixture is None or mixture.separation < MIN_SEPARATION:
        return None
    # Where the offset is small, as without the shifted element, the group is unknown.
    min_offset = max(MIN_OFFSET, MIN_SEPARATION / 2 * mixture.noise)
    is_assigned = ~mixture.is_outlier & (abs(mixture.offsets) > min_offset)
    minority, majority = sorted(
        [is_assigned & mixture.is_shifted, is_assigned & ~mixture.is_shifted],
        key=np.count_nonzero,
    )
    if minority.sum() < min_size:
        return None
    features = np.hstack([frames.descriptors, frames.compositions])
    features = features / (features.std(axis=0) + 1e-9)
    distances = cdist(features, features)
    np.fill_diagonal(distances, np.inf)
    nearest = distances[minority].argmin(axis=1)
    if np.mean(majority[nearest]) < MIN_INTERLEAVING * np.mean(~minority):
        return None
    return Groups(minority, majority, mixture.residuals)


def check_isolated_atom_energies(
    isolated_atoms: Sequence[Frame],
    sample: SurrogatePredictions,
    atomic_numbers: np.ndarray,
) -> None:
    """Refuse energies of isolated atoms that imply impossible binding energies."""
    frames = sample.select_frames(~np.isnan(sample.energies))
    atoms = [
        atom for atom in isolated_atoms if atom.energy is not None and atom.weight > 0
    ]
    if not atoms or not len(frames.indices):
        return
    species = atomic_numbers.searchsorted([atom.numbers[0] for atom in atoms])
    isolated_energies = np.full(len(atomic_numbers), np.nan)
    isolated_energies[species] = [atom.energy for atom in atoms]
    min_binding, max_binding = BINDING_ENERGY_BOUNDS

    def refuse_atom(atom: Frame, binding_energy: float) -> None:
        raise create_refusal(
            f"{atom.source_location}: an isolated {chemical_symbols[atom.numbers[0]]} "
            f"atom has {atom.energy:.6g} eV, which implies a binding energy of "
            f"{binding_energy:.4g} eV/atom; expected 0 to {max_binding:g}. Give "
            "reference energies in eV, computed with the same settings as the other "
            "frames."
        )

    # Where the compositions determine an element's energy, compare it directly.
    fitted_energies, residuals = fit_reference_energies(
        frames.compositions, frames.energies
    )
    inverse = np.linalg.pinv(frames.compositions, rcond=1e-8)
    is_determined = np.isclose((inverse @ frames.compositions).diagonal(), 1)
    tolerances = max_binding + abs(inverse) @ abs(residuals)
    for atom, element in zip(atoms, species, strict=True):
        binding_energy = atom.energy - fitted_energies[element]
        if is_determined[element] and abs(binding_energy) > tolerances[element]:
            refuse_atom(atom, binding_energy)

    # The most strongly bound frame whose references are all known must be plausible.
    binding_energies = (
        frames.compositions @ np.nan_to_num(isolated_energies) - frames.energies
    )
    is_complete = ~frames.compositions[:, np.isnan(isolated_energies)].any(axis=1)
    for atom, element in zip(atoms, species, strict=True):
        values = binding_energies[is_complete & (frames.compositions[:, element] > 0)]
        if len(values) and (
            values.max() < min_binding or np.median(values) > max_binding
        ):
            refuse_atom(atom, float(np.median(values)))

"""Detects coordinates in nanometers or bohr from the nearest-neighbor distances."""

from itertools import compress

import numpy as np
from ase.data import covalent_radii
from ase.geometry import complete_cell, wrap_positions
from ase.units import Bohr
from scipy.spatial import KDTree

from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.neighbors import find_pairs
from nnff.training.data_checks.messages import (
    create_refusal,
    describe_frames,
    get_source_name,
)
from nnff.training.statistics import take_atoms

SAMPLE_FRAME_COUNT, SAMPLE_ATOM_COUNT = 200, 20_000
# A bond ratio is a nearest-neighbor distance over the sum of covalent radii. Its median
# over a frame is 0.8 to 1.25 at ambient pressure, and above 0.5 at several TPa.
MIN_BOND_RATIO = 0.3
# In bohr, every frame exceeds the first ratio, and the median lies between the others.
BOHR_BOND_RATIOS = 1.25, 1.45, 2.6
MIN_ATOM_COUNT = 4  # a smaller frame may be part of a bond scan
NOBLE_GASES = 2, 10, 18, 36, 54, 86  # like atomic H, not at their covalent radii


def check_length_unit(dataset: Dataset) -> None:
    """Runs before any search within the cutoff, which takes minutes in nanometers."""
    order = np.random.default_rng(0).permutation(len(dataset))[:SAMPLE_FRAME_COUNT]
    indices = take_atoms(dataset, order, SAMPLE_ATOM_COUNT)
    frames = [dataset[index] for index in indices]
    ratios = np.array([bound_bond_ratio(frame) for frame in frames])
    is_short = ratios < MIN_BOND_RATIO
    is_decisive = np.array(
        [
            len(frame.numbers) >= MIN_ATOM_COUNT
            or (frame.pbc.all() and frame.volume < len(frame.numbers))
            for frame in frames
        ]
    )
    if not is_short[np.isfinite(ratios)].all():
        is_short &= is_decisive
    if is_short.any():
        raise create_refusal(
            f"{describe_frames(dataset, indices[is_short])}: nearest neighbors are at "
            f"{np.median(ratios[is_short]):.2f} times the sum of their covalent radii. "
            "The length unit is probably nanometers, or the coordinates are "
            "fractional. Convert positions and cells to Å (from nm, multiply by 10)."
        )

    is_hydrogen_or_noble = set(dataset.elements) <= {1, *NOBLE_GASES}
    min_ratio, min_median, max_ratio = BOHR_BOND_RATIOS
    is_scored = (dataset.sizes[indices] != 2) | np.array([f.pbc.all() for f in frames])
    if is_hydrogen_or_noble or (ratios[is_scored] < min_ratio).any():
        return
    ratios = np.array(
        [_compute_bond_ratio(f, max_ratio) for f in compress(frames, is_scored)]
    )
    ratios = ratios[ratios < max_ratio]  # without isolated atoms and gases
    if len(ratios) and ratios.min() >= min_ratio and np.median(ratios) >= min_median:
        raise create_refusal(
            f"{get_source_name(frames[0])}: nearest neighbors are at "
            f"{np.median(ratios):.2f} times the sum of their covalent radii, and no "
            "frame has a normal bond length. The length unit is probably bohr. Give "
            f"--units, such as --units hartree,bohr, or multiply lengths by {Bohr:.4f}."
        )


def bound_bond_ratio(frame: Frame) -> float:
    """Return an upper bound of the median bond ratio, quickly at any density."""
    positions = frame.positions
    if frame.pbc.any():
        positions = wrap_positions(positions, complete_cell(frame.cell), frame.pbc)
    radii = covalent_radii[frame.numbers]
    ratios = np.linalg.norm(frame.cell[frame.pbc], axis=1).min(initial=np.inf) / (
        2 * radii
    )
    if len(positions) > 1:
        distances, neighbors = KDTree(positions).query(positions, k=[2])
        ratios = np.minimum(ratios, distances[:, 0] / (radii + radii[neighbors[:, 0]]))
    return float(np.median(ratios))


def _compute_bond_ratio(frame: Frame, max_ratio: float) -> float:
    """Return the median bond ratio over the atoms that can bond, up to `max_ratio`."""
    radii = covalent_radii[frame.numbers]
    pairs = find_pairs(
        frame.positions, frame.cell, frame.pbc, 2 * radii.max() * max_ratio
    )
    ratios = np.full(len(radii), max_ratio)
    pair_radii = radii[pairs.centers] + radii[pairs.neighbors]
    np.minimum.at(
        ratios, pairs.centers, np.linalg.norm(pairs.vectors, axis=1) / pair_radii
    )
    ratios = ratios[~np.isin(frame.numbers, NOBLE_GASES)]
    return float(np.median(ratios)) if len(ratios) else max_ratio

"""The statistics of a data set, with its duplicate and suspect frames."""

import hashlib
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.neighbors import find_min_pair_distances
from nnff.data.suspects import (
    describe_net_force,
    find_suspect_energies,
    find_suspect_forces,
)

DISTANCE_CUTOFF = 5.0  # Å; pairs of elements that are never this close are not listed
MIN_DISTANCE_RATIO = 0.5  # of the sum of covalent radii; H₂ is at 1.2 and N₂ at 0.8
MAX_FINDINGS = 100  # duplicates and suspects that are named; all are counted
_QUANTITIES = ("atoms", "volume", "energy", "force_rms", "stress")


@dataclass(frozen=True)
class Distribution:
    min: float
    median: float
    max: float
    std: float


@dataclass(frozen=True)
class ClosestPair:
    distance: float  # Å
    source_location: str


@dataclass(frozen=True)
class Finding:
    source_location: str
    reason: str


@dataclass(frozen=True)
class Summary:
    """The field names are the keys of `nnff inspect --json`."""

    frames: int
    atoms: int
    elements: list[str]
    atoms_by_element: dict[str, int]
    periodic_frames: int  # along at least one direction
    coverage: dict[str, int]  # label -> frame count
    config_types: dict[str, int]  # name -> frame count
    shortest_distances: dict[str, ClosestPair]  # by pair of elements: "H-O"
    spreads: dict[str, Distribution]  # over frames
    duplicate_frames: int
    duplicates: list[Finding]
    suspect_frames: int
    suspects: list[Finding]
    notes: list[str]
    warnings: list[str]


def summarize_dataset(dataset: Dataset) -> Summary:
    """Describe `dataset` in one pass that keeps a few numbers for each frame."""
    numbers = np.array(dataset.elements)
    symbols = [chemical_symbols[number] for number in numbers]
    values = np.empty((len(dataset), len(_QUANTITIES)))
    element_counts = np.empty((len(dataset), len(numbers)), dtype=np.int32)
    distance_ratios = np.empty(len(dataset))
    group_ids = np.empty(len(dataset), dtype=np.uint32)
    hashes = np.empty(len(dataset), dtype="V16")
    config_types: Counter[str] = Counter()
    distances = _DistanceTracker(numbers)
    reasons: dict[int, list[str]] = defaultdict(list)
    periodic_count = 0
    for index, frame in enumerate(dataset):
        values[index] = _compute_quantities(frame)
        element_counts[index] = (frame.numbers[:, None] == numbers).sum(axis=0)
        hashes[index] = hashlib.blake2b(frame.pack_structure(), digest_size=16).digest()
        config_types[frame.config_type] += 1
        group_ids[index] = zlib.crc32(frame.config_type.encode(errors="replace"))
        periodic_count += bool(frame.pbc.any())
        distance_ratios[index], overlap = distances.add_frame(frame)
        for reason in filter(None, (overlap, describe_net_force(frame))):
            reasons[index].append(reason)
    del config_types[""]

    columns = dict(zip(_QUANTITIES, values.T, strict=True))
    for suspects in (
        find_suspect_forces(columns["force_rms"], distance_ratios),
        find_suspect_energies(
            columns["energy"], element_counts, group_ids, distance_ratios
        ),
    ):
        for index, reason in suspects.items():
            reasons[index].append(reason)
    _, first_indices, inverse = np.unique(
        hashes, return_index=True, return_inverse=True
    )
    originals = first_indices[inverse]
    duplicates = np.flatnonzero(originals != np.arange(len(dataset)))
    atom_counts = element_counts.sum(axis=0).tolist()
    return Summary(
        frames=len(dataset),
        atoms=int(dataset.sizes.sum()),
        elements=symbols,
        atoms_by_element=dict(zip(symbols, atom_counts, strict=True)),
        periodic_frames=periodic_count,
        coverage=dict(dataset.coverage),
        config_types=dict(config_types.most_common()),
        shortest_distances=distances.get_closest_pairs(),
        spreads={
            name: _compute_distribution(column[~np.isnan(column)])
            for name, column in columns.items()
            if not np.isnan(column).all()
        },
        duplicate_frames=len(duplicates),
        duplicates=[
            _describe_duplicate(dataset[index], dataset[originals[index]])
            for index in duplicates[:MAX_FINDINGS]
        ],
        suspect_frames=len(reasons),
        suspects=[
            Finding(dataset[index].source_location, "; ".join(reasons[index]))
            for index in sorted(reasons)[:MAX_FINDINGS]
        ],
        notes=list(dataset.notes),
        warnings=list(dataset.warnings),
    )


class _DistanceTracker:
    """The minimum distance of each pair of elements, and the frame that has it."""

    def __init__(self, atomic_numbers: np.ndarray) -> None:
        self._numbers = atomic_numbers
        radii = covalent_radii[atomic_numbers]
        self._bond_lengths = radii[:, None] + radii
        self._distances = np.full_like(self._bond_lengths, np.inf)
        self._source_locations = np.full(self._distances.shape, "", dtype=object)

    def add_frame(self, frame: Frame) -> tuple[float, str | None]:
        """Return the minimum distance in covalent radii, and why it is suspect."""
        distances = find_min_pair_distances(frame, self._numbers, DISTANCE_CUTOFF)
        self._source_locations[distances < self._distances] = frame.source_location
        np.minimum(self._distances, distances, out=self._distances)
        ratios = distances / self._bond_lengths
        first, second = divmod(int(ratios.argmin()), len(ratios))
        ratio = float(ratios[first, second])
        if ratio >= MIN_DISTANCE_RATIO:
            return ratio, None
        pair_name = self._format_pair(first, second)
        return ratio, f"{pair_name} only {distances[first, second]:.3f} Å apart"

    def get_closest_pairs(self) -> dict[str, ClosestPair]:
        return {
            self._format_pair(first, second): ClosestPair(
                float(self._distances[first, second]),
                self._source_locations[first, second],
            )
            for first, second in np.argwhere(np.triu(np.isfinite(self._distances)))
        }

    def _format_pair(self, *element_indices: int) -> str:
        return "-".join(
            chemical_symbols[self._numbers[i]] for i in sorted(element_indices)
        )


def _compute_quantities(frame: Frame) -> list[float]:
    atom_count = len(frame.numbers)
    return [
        atom_count,
        frame.volume / atom_count if frame.pbc.all() else np.nan,
        np.nan if frame.energy is None else frame.energy / atom_count,
        np.nan if frame.forces is None else np.sqrt(np.mean(frame.forces**2)),
        np.nan if frame.stress is None else np.abs(frame.stress).max(),
    ]


def _compute_distribution(values: np.ndarray) -> Distribution:
    return Distribution(
        min=float(values.min()),
        median=float(np.median(values)),
        max=float(values.max()),
        std=float(values.std()),
    )


def _describe_duplicate(frame: Frame, original: Frame) -> Finding:
    reason = f"the same structure as {original.source_location}"
    if frame.energy is not None and original.energy is not None:
        difference = frame.energy - original.energy
        if abs(difference) > 1e-4:
            reason += f", with an energy {difference:+.3g} eV from it"
    return Finding(frame.source_location, reason)

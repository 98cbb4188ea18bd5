"""The cutoff and the distances that follow from the data."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import neighbor_list
from numpy.testing import assert_allclose

from nnff.data.reading import read_frames
from nnff.graph.batches import BatchLoader
from nnff.training.hyperparameters import Hyperparameters, StatisticsHyperparameters
from nnff.training.statistics import choose_cutoff, compute_statistics
from tests.samples import label_with_emt, make_labelled_alloys


@pytest.mark.parametrize(("a", "cutoff"), [(2.7, 5.0), (3.6, 6.2), (4.2, 7.0)])
def test_choose_cutoff_reaches_80th_neighbor_within_bounds(a, cutoff):
    """The shells of fcc hold 78 atoms within 1.6 a, and the next lies at √3 a."""
    frames = read_frames([label_with_emt(bulk("Cu", "fcc", a), stress=None)])

    assert choose_cutoff(frames, Hyperparameters()) == cutoff


def test_choose_cutoff_excludes_farthest_pairs_of_molecule():
    """Of the 55 pairs of this chain, one is 7 Å apart, two 6.3 and three 5.6."""
    chain = Atoms("H11", [(0.7 * k, 0, 0) for k in range(11)])

    assert choose_cutoff(read_frames([label_with_emt(chain)]), Hyperparameters()) == 5.6


def test_min_pair_distances_include_frames_beyond_sample():
    frames = read_frames(make_labelled_alloys(12))
    atomic_numbers = np.array(frames.elements)
    loader = BatchLoader(frames, atomic_numbers, 4.5)

    statistics = compute_statistics(
        loader,
        len(frames),
        atomic_numbers,
        4.5,
        StatisticsHyperparameters(max_frame_count=1),
    )

    expected = np.full((2, 2), np.inf)
    for atoms in make_labelled_alloys(12):
        i, j, distances = neighbor_list("ijd", atoms, 4.5)
        species = atomic_numbers.searchsorted(atoms.numbers)
        np.minimum.at(expected, (species[i], species[j]), distances)
    assert_allclose(statistics.min_pair_distances, expected, rtol=1e-6)

"""Error bars: the variation of predictions over samples of the posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from nnff.graph.observables import Observables
from nnff.graph.structures import StructureBatch
from nnff.jacobian.rows import compute_parameter_gradient, iterate_jacobian_rows
from nnff.models.potential import Potential
from nnff.models.prediction import PerAtomResults, predict_per_atom
from nnff.uncertainty.extrapolation.messages import count_undetermined_atoms

# The share of a force's variance that is estimated from the atom's extrapolation score,
# which has less sampling noise, and does not vanish by symmetry.
SCORE_SHARE = 0.4
# Where no label constrains the energy, as in cells larger than any in training, errors
# are up to three times the std. So variance beyond the threshold counts 1 + 8 times.
EXCESS_VARIANCE_WEIGHT = 8.0
MIN_UNDETERMINED_ENERGY = 1.0  # eV per atom of an undetermined composition


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Samples of the filter's covariance, and their calibration.

    With `raw_std` the RMS of a linearized prediction over the samples:

        calibrated_std² = (scale · raw_std)² + floor²
    """

    posterior_samples: np.ndarray  # (sample_count, parameter_count), of zero mean
    force_scale: float
    force_floor: float  # eV/Å
    energy_scale: float
    # The weights of the columns of `ForceSampler.compute_variances` in raw_std². Format
    # version 1 has none, and was calibrated for the slower `compute_raw_std`.
    force_weights: np.ndarray | None = None
    force_step: float = 0.0  # the `step_size` of the `ForceSampler`
    force_sample_indices: np.ndarray | None = None  # the samples that it uses
    typical_force_std: float = 0.0  # eV/Å; the mean over held-out atoms
    # eV/atom; the largest raw std of an energy that `energy_scale` was fitted for
    energy_std_threshold: float | None = None


class ForceSampler:
    """Estimates the variance of forces from a few samples, at one force call each.

    Two samples suffice because the estimate pools components and neighbors.
    """

    def __init__(
        self, potential: Potential, posterior_samples: np.ndarray, step_size: float
    ) -> None:
        """`potential` has no guard. `step_size` is that of the finite differences."""
        self._step_size = step_size
        samples = potential.parameters.new_tensor(posterior_samples)
        self._potentials = [
            potential.with_parameters(potential.parameters + step_size * sample)
            for sample in samples
        ]

    def compute_variances(
        self, structures: StructureBatch, results: PerAtomResults
    ) -> np.ndarray:
        """Return (atom_count, 2) for each atom's force, and for its neighbors'."""
        variances = np.zeros(len(results.forces))
        for potential in self._potentials:
            changes = predict_per_atom(potential, structures).forces - results.forces
            variances += np.einsum("ax,ax->a", changes, changes)
        variances /= 3 * len(self._potentials) * self._step_size**2
        cutoff = potential.architecture.cutoff
        return np.column_stack(
            [variances, _average_over_neighbors(variances, structures, cutoff)]
        )


class StdEstimator:
    """Calibrated standard deviations of a potential, which may have a guard.

    They are those of the unguarded potential, plus the change that the guard makes.
    """

    def __init__(self, potential: Potential, uncertainty: Uncertainty) -> None:
        self._potential, self._uncertainty = potential, uncertainty
        self._unguarded = potential
        if potential.guard is not None:
            self._unguarded = potential.architecture.create_potential(
                potential.parameters, process_group=potential.process_group
            )

    @cached_property
    def _force_sampler(self) -> ForceSampler:
        uncertainty = self._uncertainty
        samples = uncertainty.posterior_samples[uncertainty.force_sample_indices]
        return ForceSampler(self._unguarded, samples, uncertainty.force_step)

    def compute_force_std(
        self, structures: StructureBatch, results: PerAtomResults
    ) -> np.ndarray:
        """Return (atom_count, 3) in eV/Å, given the potential's `results`."""
        uncertainty = self._uncertainty
        if uncertainty.force_weights is None:
            samples = uncertainty.posterior_samples
            _, raw_std = compute_raw_std(self._unguarded, structures, samples)
            return np.hypot(uncertainty.force_scale * raw_std, uncertainty.force_floor)
        unguarded = self._predict_unguarded(structures, results)
        terms = self._force_sampler.compute_variances(structures, unguarded)
        variances = uncertainty.force_scale**2 * terms @ uncertainty.force_weights
        variances += uncertainty.force_floor**2
        if (guard := self._potential.guard) is not None:
            ratios = guard.compute_score_ratios(
                structures.species, results.extrapolation_scores
            )
            if ratios is not None and uncertainty.typical_force_std:
                by_score = (uncertainty.typical_force_std * ratios) ** 2
                variances += SCORE_SHARE * (by_score - variances)
        return np.sqrt(variances[:, None] + (results.forces - unguarded.forces) ** 2)

    def compute_energy_std(
        self, structures: StructureBatch, results: PerAtomResults
    ) -> np.ndarray:
        """Return (frame_count,) in eV, given the potential's `results`."""
        uncertainty = self._uncertainty
        raw_std = compute_raw_energy_std(
            self._unguarded, structures, uncertainty.posterior_samples
        )
        if (threshold := uncertainty.energy_std_threshold) is not None:
            excess = raw_std**2 - (threshold * structures.atom_counts) ** 2
            raw_std = np.sqrt(raw_std**2 + EXCESS_VARIANCE_WEIGHT * excess.clip(min=0))
        std = uncertainty.energy_scale * raw_std
        if uncertainty.force_weights is None:
            return std
        unguarded = self._predict_unguarded(structures, results)
        guard_change = np.add.reduceat(
            results.energies - unguarded.energies, structures.frame_offsets
        )
        # Where the data does not separate the reference energies, each is unknown.
        references = self._potential.architecture.reference_energies
        offset = count_undetermined_atoms(self._potential, structures) * max(
            np.sqrt(np.mean(references**2)), MIN_UNDETERMINED_ENERGY
        )
        return np.sqrt(std**2 + guard_change**2 + offset**2)

    def _predict_unguarded(
        self, structures: StructureBatch, results: PerAtomResults
    ) -> PerAtomResults:
        if self._potential.guard is None or results.extrapolation_scores.max() <= 1:
            return results
        return predict_per_atom(self._unguarded, structures)


def compute_calibrated_std(
    potential: Potential, structures: StructureBatch, uncertainty: Uncertainty
) -> tuple[np.ndarray, np.ndarray]:
    """Return the calibrated std of energies (eV) and of force components (eV/Å)."""
    estimator = StdEstimator(potential, uncertainty)
    results = predict_per_atom(potential, structures)
    return (
        estimator.compute_energy_std(structures, results),
        estimator.compute_force_std(structures, results),
    )


def compute_raw_energy_std(
    potential: Potential, structures: StructureBatch, posterior_samples: np.ndarray
) -> np.ndarray:
    """Return the (frame_count,) raw std of the total energies."""
    frame_count, atom_count = len(structures.atom_counts), len(structures.species)
    coefficients = Observables(
        np.ones(frame_count), np.zeros((atom_count, 3)), np.zeros((frame_count, 6))
    )
    rows = compute_parameter_gradient(
        potential, structures, coefficients, by_frame=True
    )
    changes = rows @ rows.new_tensor(posterior_samples).T
    return changes.square().mean(dim=1).sqrt().double().cpu().numpy()


def compute_raw_std(
    potential: Potential, structures: StructureBatch, posterior_samples: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw std of energies (frame_count,) and forces (atom_count, 3).

    It uses every sample and the whole Jacobian, at the cost of about ten force calls.
    """
    samples = potential.parameters.new_tensor(posterior_samples).T
    variances = [
        potential.process_group.all_gather_vector((rows @ samples).square().mean(dim=1))
        for _, rows in iterate_jacobian_rows(
            potential, structures, include_stress=False
        )
    ]
    std = torch.cat(variances).sqrt().double().cpu().numpy()
    force_std, energy_std = np.split(std, [3 * len(structures.species)])
    return energy_std, force_std.reshape(-1, 3)


def _average_over_neighbors(
    values: np.ndarray, structures: StructureBatch, cutoff: float
) -> np.ndarray:
    """Average over each atom and its neighbors, with weights that end at `cutoff`."""
    vectors, has_pairs = structures.pair_vectors, structures.pair_counts > 0
    weights = (1 - np.einsum("px,px->p", vectors, vectors) / cutoff**2).clip(min=0)
    starts = structures.pair_offsets[:-1][has_pairs]
    sums, total_weights = values.copy(), np.ones(len(values))
    total_weights[has_pairs] += np.add.reduceat(weights, starts)
    weights *= values.take(structures.neighbor_indices)
    sums[has_pairs] += np.add.reduceat(weights, starts)
    return sums / total_weights

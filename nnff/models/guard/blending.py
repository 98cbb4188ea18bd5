"""The guard of a finished model: outside the data, it blends into a physical baseline.

An atom's score s is the standard deviation that a linear fit to the training atoms'
features would have at its own features x, over the largest one that such data gives:

    s = |x W + w₀|

W is a random sketch of the inverse square root of the training features' Gram matrix.

Errors of site energies mostly cancel between neighbors, and a change of one of them
does not. So the learned energy E stays as it is for as long as possible. Let b be the
baseline's height above the lowest site energy in training, E₀, and S a smooth step from
0 to 1. Beyond s = 1, E gets soft bounds, which change nothing between them:

    floor = E₀ + r b - depth        ceiling = E₀ + b + height        r = 1 - 1 / s

They have the weight S(GATE_RATE · r). Let t = ln(s / onset) / ln ratio. With one
element, E is then blended into the baseline, plus a margin that exceeds its errors:

    E ← (1 - f) E + f (E₀ + b + margin)        f = S(t)

Several elements share the energy of their bonds arbitrarily, so a high E may compensate
a neighbor's low one, and lowering it alone would create a minimum. There the first
blend is one-sided and a second ends at the ceiling, so E does not decrease with t:

    E ← E + S(t) softplus(E₀ + b + margin - E)
    E ← (1 - f) E + f ceiling                  f = S(t - 1)
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from nnff.graph.atom_graph import merge_elements, select_by_element
from nnff.models.guard.baseline import (
    DECAY_EXPONENTS,
    DENSITY_OFFSET,
    Baseline,
    compute_decay,
    compute_radius_sums,
)
from nnff.models.guard.interface import (
    DeviceGuard,
    ExtrapolationGuard,
    GuardInputs,
    LearnedTerms,
)
from nnff.models.guard.smoothstep import compute_smoothstep_and_derivative

# Stored models depend on these two.
GATE_RATE = 3.0  # the bounds have their full weight from s = 1.5 on
BOUND_WIDTH = 0.5  # of the baseline's error; an energy can lie so far beyond a bound
COMPOSITION_TOLERANCE = 1e-9  # of the largest eigenvalue of `composition_products`


@dataclass(frozen=True, eq=False, kw_only=True)
class BlendingGuard(ExtrapolationGuard):
    projections: np.ndarray  # (element_count, feature_count + 1, sketch_size) W; w₀
    baseline: Baseline
    floor_depths: np.ndarray  # (element_count,) eV
    ceiling_heights: np.ndarray  # (element_count,) eV
    blend_onsets: np.ndarray  # (element_count,) scores at t = 0
    blend_ratios: np.ndarray  # (element_count,) the score at t = 1 over the onset
    margins: np.ndarray  # (element_count,) eV
    composition_products: np.ndarray  # (element_count, element_count) Σ of fractions'
    max_leverages: np.ndarray  # (element_count,) xᵀ G⁻¹ x at the score 1
    typical_leverages: np.ndarray  # the same at the mean score of held-out atoms
    # The rest lets fine-tuning extend the guard without the earlier frames.
    gram_factors: np.ndarray  # (element_count, feature_count + 1, same) Cholesky
    site_noise: float  # eV; the standard deviation at the leverage 1
    atom_counts: np.ndarray  # (element_count,) in training

    def upload_constants(self, upload: Callable[[np.ndarray], Tensor]) -> DeviceGuard:
        _, _, attraction, constant, residual = self.baseline.coefficients
        # The bounds of `without_blending` are infinite, so they cannot be targets.
        is_one_sided = np.isfinite(self.blend_onsets) & (len(self.margins) > 1)
        target_heights = np.where(is_one_sided, self.ceiling_heights, self.margins)
        constants = _BlendConstants(
            offset=(constant - self.min_energies) / residual,
            attraction=attraction / residual,
            residual=residual,
            floor_base=self.min_energies - self.floor_depths,
            ceiling_base=self.min_energies + self.ceiling_heights,
            target_base=self.min_energies + target_heights,
            margin_base=self.min_energies + self.margins,
            one_sided_rate=np.where(is_one_sided, 1.0, 0.0),
            blend_delay=np.where(is_one_sided, 1.0, 0.0),
            log_onset=np.log(self.blend_onsets),
            blend_rate=1 / np.log(self.blend_ratios),
        )
        return _DeviceBlendingGuard(
            weights=[upload(matrix[:-1]) for matrix in self.projections],
            offsets=[upload(matrix[-1]) for matrix in self.projections],
            constants=upload(np.column_stack(constants)),
        )

    def compute_pair_functions(
        self, atomic_numbers: np.ndarray, distances: np.ndarray, cutoff: float
    ) -> np.ndarray:
        """The two sums are (a R + b ρ) / τ and ρ."""
        radius_sums = compute_radius_sums(atomic_numbers)[:, None]
        repulsion, density = (
            compute_decay(distances, radius_sums, self.baseline.stiffness * k, cutoff)[
                0
            ]
            for k in DECAY_EXPONENTS
        )
        a, b, _, _, residual = (
            values.repeat(len(atomic_numbers))[:, None]
            for values in self.baseline.coefficients
        )
        return np.stack([(a * repulsion + b * density) / residual, density], axis=2)

    def without_blending(self) -> Self:
        infinite = np.full_like(self.margins, np.inf)
        return replace(
            self, floor_depths=infinite, ceiling_heights=infinite, blend_onsets=infinite
        )

    def compute_score_ratios(
        self, species: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        return scores * np.sqrt(self.max_leverages / self.typical_leverages)[species]

    def count_undetermined_atoms(self, compositions: np.ndarray) -> np.ndarray:
        eigenvalues, eigenvectors = np.linalg.eigh(self.composition_products)
        is_free = eigenvalues < COMPOSITION_TOLERANCE * eigenvalues[-1]
        counts = np.linalg.norm(compositions @ eigenvectors[:, is_free], axis=1)
        return np.where(counts > 1e-3, counts, 0)


class _BlendConstants(NamedTuple):
    """Arrays over elements, or tensors over atoms."""

    offset: Any  # the baseline's constant less E₀, over `residual`
    attraction: Any  # over `residual`
    residual: Any
    floor_base: Any  # eV; these four are the values at b = 0
    ceiling_base: Any
    target_base: Any
    margin_base: Any
    one_sided_rate: Any  # the factor of t in the one-sided blend; 0 disables it
    blend_delay: Any  # the value of t at which the two-sided blend starts
    log_onset: Any
    blend_rate: Any


@dataclass(frozen=True)
class _DeviceBlendingGuard(DeviceGuard):
    weights: list[Tensor]  # for each element, (feature_count, sketch_size)
    offsets: list[Tensor]  # for each element, (sketch_size,)
    constants: Tensor  # (element_count, column_count) the columns of `_BlendConstants`

    def apply_guard(
        self, inputs: GuardInputs, terms: LearnedTerms, may_branch: bool
    ) -> tuple[LearnedTerms, Tensor]:
        graph = inputs.graph
        sketches = list(
            map(torch.addmm, self.offsets, inputs.element_features, self.weights)
        )
        scores = merge_elements(
            [torch.linalg.vector_norm(sketch, dim=1) for sketch in sketches], graph
        )
        if may_branch and not (scores > 1).any():
            return terms, scores

        constants = _BlendConstants(*select_by_element(self.constants, graph).unbind(1))
        blend = _compute_blend(terms.energies, scores, inputs.pair_sums, constants)
        score_gradients = [
            (sketch * blend.by_square_score[centers, None]) @ weights.T
            for sketch, weights, centers in zip(
                sketches, self.weights, graph.element_indices, strict=True
            )
        ]
        gradients = terms.feature_gradients.mul_(blend.by_energy[:, None])
        gradients.add_(merge_elements(score_gradients, graph), alpha=2)
        return LearnedTerms(blend.energies, gradients, blend.by_pair_sums), scores


class _Blend(NamedTuple):
    """Guarded site energies, and their derivatives by each input."""

    energies: Tensor
    by_energy: Tensor
    by_square_score: Tensor
    by_pair_sums: Tensor


def _compute_blend(
    energies: Tensor, scores: Tensor, pair_sums: Tensor, constants: _BlendConstants
) -> _Blend:
    attraction, residual = constants.attraction, constants.residual
    root = (pair_sums[:, 1] + DENSITY_OFFSET).sqrt()
    scaled_b = constants.offset + pair_sums[:, 0] - attraction * root
    # The default threshold would leave a step of 2e-9 in float64.
    b = residual * softplus(scaled_b, threshold=40)

    s = scores.clamp(min=1)
    inverse_s = s.reciprocal()
    r = 1 - inverse_s
    floor = torch.addcmul(constants.floor_base, r, b)
    clipped = energies.clamp(floor, constants.ceiling_base + b)
    width = BOUND_WIDTH * residual
    overshoot = ((energies - clipped) / width).tanh()
    bounded = torch.addcmul(clipped, width, overshoot)
    gate, gate_derivative = compute_smoothstep_and_derivative(GATE_RATE * r)
    gated = torch.lerp(energies, bounded, gate)

    t = (s.log() - constants.log_onset).clamp(min=0) * constants.blend_rate
    g, g_derivative = compute_smoothstep_and_derivative(constants.one_sided_rate * t)
    scaled_deficit = (constants.margin_base + b - gated) / width
    deficit = width * softplus(scaled_deficit, threshold=40)
    raised = torch.addcmul(gated, g, deficit)

    f, f_derivative = compute_smoothstep_and_derivative(t - constants.blend_delay)
    raised_weight, target = 1 - f, constants.target_base + b

    by_margin = raised_weight * g * scaled_deficit.sigmoid()
    learned_weight = raised_weight - by_margin
    by_bound = learned_weight * gate * overshoot.square()
    by_floor = torch.where(overshoot < 0, by_bound, 0)
    by_gate = learned_weight * (bounded - energies)
    by_r = (by_floor * b).addcmul_(by_gate, gate_derivative, value=GATE_RATE)
    by_t = raised_weight * g_derivative * deficit
    by_t.addcmul_(f_derivative, target - raised)
    by_log_s = (by_r * inverse_s).addcmul_(by_t, constants.blend_rate)
    by_b = f + by_margin + by_bound - by_floor * inverse_s
    by_repulsion = by_b * residual * scaled_b.sigmoid()
    by_density = by_repulsion * attraction / (-2 * root)
    return _Blend(
        energies=torch.lerp(raised, target, f),
        by_energy=learned_weight - by_bound,
        by_square_score=by_log_s * inverse_s.square() / 2,
        by_pair_sums=torch.stack([by_repulsion, by_density], dim=1),
    )

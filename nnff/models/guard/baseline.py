"""A second-moment (Gupta) potential that is fitted to the learned site energies.

With d the sum of a pair's covalent radii, and k = `stiffness`:

    R = Σ_j exp(10 k (1 - r / d))        ρ = Σ_j exp(7 k (1 - r / d))

    B = a R + b ρ - c √ρ + constant      a, b, c ≥ 0 for each element

It is crude, but it has one minimum under uniform scaling and a finite cohesive energy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii

from nnff.graph.structures import StructureBatch

DECAY_EXPONENTS = 10.0, 7.0  # of R and ρ
DENSITY_OFFSET = 1e-3  # added to ρ, so that √ρ is smooth for an isolated atom
MIN_RESIDUAL = 0.01  # eV


class BaselineCoefficients(NamedTuple):
    """Each is (element_count,), in eV."""

    repulsion: np.ndarray  # a
    density: np.ndarray  # b
    attraction: np.ndarray  # c
    constant: np.ndarray
    residual: np.ndarray  # the weighted RMS error of B


@dataclass(frozen=True, eq=False, kw_only=True)
class Baseline:
    """It keeps its normal equations, so that fine-tuning can add to them."""

    stiffness: float
    # (element_count, 5, 5) Σ weight · v vᵀ over atoms, for v = (1, R, ρ, -√ρ, energy)
    energy_products: np.ndarray
    # The same for the change of v under a uniform strain.
    strain_products: np.ndarray
    coefficients: BaselineCoefficients

    @classmethod
    def solve_equations(
        cls, stiffness: float, energy_products: np.ndarray, strain_products: np.ndarray
    ) -> "Baseline":
        rows = list(map(_solve_element, energy_products, strain_products))
        return cls(
            stiffness=stiffness,
            energy_products=energy_products,
            strain_products=strain_products,
            coefficients=BaselineCoefficients(*np.transpose(rows)),
        )

    def compute_loss(self) -> float:
        """Return the weighted sum of squared errors, which selects `stiffness`."""
        a, b, c, constant, _ = self.coefficients
        v = np.column_stack([constant, a, b, c, -np.ones_like(a)])
        products = self.energy_products + self.strain_products
        return float(np.einsum("ei,eij,ej->", v, products, v))


def _solve_element(energy: np.ndarray, strain: np.ndarray) -> list[float]:
    from scipy.optimize import nnls  # slow to import

    if not (total_weight := energy[0, 0]):
        return [0, 0, 0, 0, MIN_RESIDUAL]
    means = energy[0, 1:] / total_weight
    covariance = energy[1:, 1:] / total_weight - np.outer(means, means)
    eigenvalues, eigenvectors = np.linalg.eigh(
        covariance + strain[1:, 1:] / total_weight
    )
    # The lower bound keeps the coefficients small where the data does not fix them.
    root = np.sqrt(eigenvalues.clip(min=1e-8))[:, None] * eigenvectors.T
    solution = nnls(root[:, :3], root[:, 3])[0]
    v = np.append(solution, -1)
    residual = max(v @ covariance @ v, MIN_RESIDUAL**2) ** 0.5
    return [*solution, -v @ means, residual]


def compute_radius_sums(atomic_numbers: np.ndarray) -> np.ndarray:
    """Return d for each pair type, Å."""
    radii = covalent_radii[atomic_numbers]
    return np.add.outer(radii, radii).ravel()


def compute_decay(
    distances: np.ndarray, radius_sums: np.ndarray, exponent: float, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a term of R or ρ, which vanishes at the cutoff, and r · its derivative."""
    power = np.square(np.square(np.minimum(distances / cutoff, 1)))
    scaled_distances = exponent * distances / radius_sums
    factor = np.exp(exponent - scaled_distances) * (1 - power)
    return factor * (1 - power), -factor * (scaled_distances * (1 - power) + 8 * power)


def compute_baseline_terms(
    structures: StructureBatch,
    atomic_numbers: np.ndarray,
    cutoff: float,
    stiffness: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (atom_count, 4) the terms (1, R, ρ, -√ρ), and their strain derivatives."""
    vectors = structures.pair_vectors
    distances = np.sqrt(np.einsum("px,px->p", vectors, vectors))
    pair_types = structures.get_pair_types(len(atomic_numbers))
    radius_sums = compute_radius_sums(atomic_numbers)[pair_types]
    centers, atom_count = structures.center_indices, len(structures.species)
    (repulsion, repulsion_derivative), (density, density_derivative) = (
        [
            np.bincount(centers, terms, atom_count)
            for terms in compute_decay(distances, radius_sums, stiffness * k, cutoff)
        ]
        for k in DECAY_EXPONENTS
    )
    root = np.sqrt(density + DENSITY_OFFSET)
    values = np.ones(atom_count), repulsion, density, -root
    derivatives = (
        np.zeros(atom_count),
        repulsion_derivative,
        density_derivative,
        -density_derivative / (2 * root),
    )
    return np.column_stack(values), np.column_stack(derivatives)

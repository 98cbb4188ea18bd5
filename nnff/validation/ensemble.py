"""Error bars of any property, by linear propagation of the posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ase.calculators.calculator import BaseCalculator

from nnff.calculator import Calculator
from nnff.model import Model

SAMPLE_COUNT = 12  # a standard deviation is then known to 20%
STEP_SIZE = 1e-3  # of the finite difference along a posterior sample


@dataclass(frozen=True)
class Ensemble:
    """Calculators whose parameters differ from `center`'s by small posterior samples.

    A relaxed energy changes to first order only through the parameters, so no member
    needs to relax a structure again.
    """

    center: BaseCalculator
    members: tuple[BaseCalculator, ...]
    scale: float  # from the RMS difference to a standard deviation


def create_ensemble(model: Model, device: str = "auto") -> Ensemble | None:
    """Return None for a model without a posterior."""
    if model.uncertainty is None:
        return None

    def create_calculator(parameters: np.ndarray) -> Calculator:
        # The guard would hide the variance just where it is largest.
        member = replace(model, parameters=parameters, guard=None)
        return Calculator(member, device, precision="float64")

    parameters = model.parameters.astype(np.float64)
    samples = model.uncertainty.posterior_samples[:SAMPLE_COUNT]
    return Ensemble(
        center=create_calculator(parameters),
        members=tuple(create_calculator(parameters + STEP_SIZE * s) for s in samples),
        scale=model.uncertainty.energy_scale / STEP_SIZE,
    )


def compute_std(
    ensemble: Ensemble | None, compute_property: Callable[[BaseCalculator], Any]
) -> Any:
    """Return the standard deviation of a number or an array; None with no ensemble."""
    if ensemble is None:
        return None
    values = np.array([compute_property(member) for member in ensemble.members])
    differences = values - compute_property(ensemble.center)
    return ensemble.scale * np.sqrt(np.mean(differences**2, axis=0))

"""The capacity of a model: what a refit must retain, and the next larger choices."""

from collections.abc import Callable
from typing import NamedTuple

from nnff.config import Settings
from nnff.data.dataset import Dataset
from nnff.model import Model
from nnff.models.family import ModelSize
from nnff.training.hyperparameters import DEFAULT_HYPERPARAMETERS, Hyperparameters
from nnff.training.warm_start import RADIAL_BASIS_KEYS, get_radial_basis

# The values of RADIAL_BASIS_KEYS for the bases above the default one.
FINER_RADIAL_BASES: tuple[tuple[float, float], ...] = (20, 16), (32, 28)


class Capacity(NamedTuple):
    family_name: str
    layer_count: int
    radial_basis: dict[str, float]  # overrides of the hyperparameters
    min_size: ModelSize | None  # of the default sizes; None if it is not to change

    @classmethod
    def from_model(cls, model: Model, settings: Settings) -> "Capacity":
        """`settings` are the user's, whose size options are never overridden."""
        family = model.architecture.family
        saved = Settings.from_mapping(
            {name: model.record["settings"][name] for name in family.sizes[0]}
        )
        size = {name: getattr(saved, name) for name in family.sizes[0]}
        is_given = any(getattr(settings, name) is not None for name in size)
        is_default = size in family.sizes and not is_given and family.layer_count == 1
        min_size = size if is_default else None
        return cls(family.name, family.layer_count, get_radial_basis(model), min_size)

    def create_hyperparameters(self, frames: Dataset) -> Hyperparameters:
        """Return hyperparameters with which `frames` support at least `min_size`."""
        hyperparameters = DEFAULT_HYPERPARAMETERS.override_values(self.radial_basis)
        if self.min_size is None:
            return hyperparameters
        family = hyperparameters.get_family(self.family_name)
        element_count = len(frames.elements)
        parameter_count, _ = family.count_parameters(element_count, self.min_size)
        support = element_count * float(frames.sizes.sum()) ** (2 / 3)
        factor = max((parameter_count + 1) / support, family.parameter_count_factor)
        key = f"{self.family_name}.parameter_count_factor"
        return hyperparameters.override_values({key: factor})


def refine_radial_basis(capacity: Capacity) -> Capacity | None:
    if capacity.family_name != "mtp" or capacity.layer_count > 1:
        return None
    for values in FINER_RADIAL_BASES:
        if values > tuple(capacity.radial_basis.values()):
            radial_basis = dict(zip(RADIAL_BASIS_KEYS, values, strict=True))
            return capacity._replace(radial_basis=radial_basis)
    return None


def increase_size(capacity: Capacity) -> Capacity | None:
    sizes = DEFAULT_HYPERPARAMETERS.get_family(capacity.family_name).sizes
    if capacity.min_size is None or capacity.min_size == sizes[-1]:
        return None
    return capacity._replace(min_size=sizes[sizes.index(capacity.min_size) + 1])


# Each returns the next larger capacity of its kind, or None if there is none.
GROWTH_STEPS: tuple[Callable[[Capacity], Capacity | None], ...] = (
    refine_radial_basis,
    increase_size,
)

"""The size of model that the data can support and the time can train."""

from functools import partial
from itertools import takewhile

from nnff.config import Settings
from nnff.errors import InputError
from nnff.models.families import FAMILIES, SIZE_SETTING_NAMES
from nnff.models.family import ModelFamily, ModelSize
from nnff.models.statistics import DatasetStatistics
from nnff.options import format_flag
from nnff.training.hyperparameters import Hyperparameters, SizingHyperparameters

MAX_ELEMENTS = 32
GPU_CORE_EQUIVALENT = 64


class _Budget:
    """What the data supports, and what there is time to train."""

    def __init__(
        self,
        settings: Settings,
        statistics: DatasetStatistics,
        atom_count: int,
        core_count: int,
        hyperparameters: SizingHyperparameters,
    ) -> None:
        self._statistics, self._atom_count = statistics, atom_count
        self._costs = hyperparameters
        if settings.max_time is None:
            self._core_seconds = (
                hyperparameters.default_core_seconds * statistics.element_count
            )
        else:
            self._core_seconds = settings.max_time * core_count

    def can_factorize(self, family: ModelFamily, size: ModelSize) -> bool:
        costs = self._costs
        parameter_count, _ = family.count_parameters(
            self._statistics.element_count, size
        )
        update_cost = costs.factorization_cost * parameter_count**3
        return parameter_count <= costs.max_unconditional_parameters or (
            parameter_count <= 3 * self._atom_count
            and costs.min_update_count * update_cost <= self._core_seconds
        )

    def can_train(self, family: ModelFamily, size: ModelSize) -> bool:
        element_count = self._statistics.element_count
        parameter_count, _ = family.count_parameters(element_count, size)
        max_parameter_count = (
            family.parameter_count_factor * element_count * self._atom_count ** (2 / 3)
        )
        atom_count = family.atoms_per_parameter * parameter_count
        return (
            parameter_count <= max_parameter_count
            and atom_count * self._estimate_atom_cost(family, size)
            <= self._core_seconds
            and self.can_factorize(family, size)
        )

    def _estimate_atom_cost(self, family: ModelFamily, size: ModelSize) -> float:
        """Return the core-seconds that an update takes for each atom."""
        costs, statistics, sample = (
            self._costs,
            self._statistics,
            self._statistics.sample,
        )
        parameter_count, feature_count = family.count_parameters(
            statistics.element_count, size
        )
        pair_cost = (
            costs.pair_cost
            + costs.pair_feature_cost * feature_count
            + costs.pair_element_cost * statistics.element_count
        )
        frame_size = (sample.atom_counts**2).sum() / sample.center_count
        tangent_count = frame_size * family.count_tangent_products(statistics, size)
        return (
            sample.pair_count / sample.center_count * pair_cost
            + costs.tangent_cost * tangent_count
            + costs.filter_cost * parameter_count**2
        )


def choose_layer_count(
    settings: Settings,
    statistics: DatasetStatistics,
    atom_count: int,
    core_count: int,
    hyperparameters: Hyperparameters,
) -> int:
    """A second layer costs time in every simulation, so it must clearly be better."""
    family, rule = hyperparameters.two_layer, hyperparameters.sizing
    if settings.layers == family.layer_count and settings.model != family.name:
        raise InputError(f"--layers 2 belongs to --model {family.name}. Leave it out.")
    if settings.layers is not None:
        return settings.layers
    is_default = (settings.model, settings.optimizer) == (family.name, "ekf") and all(
        getattr(settings, name) is None for name in (*SIZE_SETTING_NAMES, "block_size")
    )
    if not is_default:
        return 1
    coordination = statistics.compute_coordination(rule.first_shell_ratio)
    if coordination >= rule.two_layer_coordination_limit:
        return 1
    size = next(s for s in family.sizes if s["channels"][0] >= rule.min_two_layer_width)
    budget = _Budget(settings, statistics, atom_count, core_count, rule)
    return 2 if budget.can_train(family, size) else 1


def choose_size(
    settings: Settings,
    family: ModelFamily,
    statistics: DatasetStatistics,
    atom_count: int,
    core_count: int,
    hyperparameters: SizingHyperparameters,
) -> ModelSize:
    """Return the largest default size that fits, overridden by `settings`."""
    given_size = _get_given_size(settings, family)
    budget = _Budget(settings, statistics, atom_count, core_count, hyperparameters)
    smallest, *larger_sizes = ({**size, **given_size} for size in family.sizes)
    # A size that the user gave in part is completed from the default sizes.
    if (
        family.reduced_sizes
        and not given_size
        and not budget.can_factorize(family, smallest)
    ):
        return max(
            filter(partial(budget.can_factorize, family), family.reduced_sizes),
            key=family.reduced_sizes.index,
            default=family.reduced_sizes[0],
        )
    return [smallest, *takewhile(partial(budget.can_train, family), larger_sizes)][-1]


def grow_size(
    settings: Settings,
    family: ModelFamily,
    statistics: DatasetStatistics,
    atom_count: int,
    core_count: int,
    hyperparameters: SizingHyperparameters,
) -> ModelSize:
    """Return the size in `settings`, or a larger default one if the user chose none."""
    size = _get_given_size(settings, family)
    if size not in family.sizes or settings.model_fields_set & size.keys():
        return size
    unsized = settings.with_values(**dict.fromkeys(size))
    default_size = choose_size(
        unsized, family, statistics, atom_count, core_count, hyperparameters
    )
    return max(size, default_size, key=family.sizes.index)


def _get_given_size(settings: Settings, family: ModelFamily) -> ModelSize:
    """Return the size settings that the user gave, and refuse another family's."""
    for other_family in FAMILIES.values():
        for name in other_family.sizes[0].keys() - family.sizes[0].keys():
            if getattr(settings, name) is not None:
                raise InputError(
                    f"{format_flag(name)} belongs to --model {other_family.name}. "
                    "Leave it out."
                )
    values = {name: getattr(settings, name) for name in family.sizes[0]}
    return {name: value for name, value in values.items() if value is not None}

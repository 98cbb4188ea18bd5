"""The tuned constants of training. They are saved with every model and checkpoint.

Those of the posterior are in `uncertainty/hyperparameters.py`, and those of a model
family are its fields.

To change one for an experiment:

    changed = Hyperparameters().override_values({"ekf.max_prior_weight": 3})
    Job(data, settings, hyperparameters=changed).run_to_completion()
"""

from dataclasses import dataclass, field

from nnff.models.dp import DeepPotentialFamily
from nnff.models.families import FAMILIES
from nnff.models.family import ModelFamily
from nnff.models.messages.family import TwoLayerFamily
from nnff.models.mtp import MomentTensorFamily
from nnff.uncertainty.hyperparameters import PosteriorHyperparameters


@dataclass(frozen=True)
class SplitHyperparameters:
    max_validation_atoms: int = 12_000
    max_validation_frames: int = 1_000
    min_frame_count: int = 4  # from which a new model has at least one validation frame
    # No further validation frame is chosen once this much is held out, with the buffer.
    max_holdout_fraction: float = 0.25
    max_holdout_atoms: int = 36_000
    hard_holdout_fraction: float = 0.45  # is never exceeded
    core_fraction: float = 0.3  # of a neighborhood that may be validated on
    # Frames whose forces differ by less than this fraction, and whose positions by less
    # than this RMS in Å, are near-duplicates.
    max_force_difference: float = 0.3
    max_duplicate_displacement: float = 0.05
    # A frame is on a trajectory if it forms an angle with a cosine below this with its
    # two nearest frames.
    max_trajectory_cosine: float = -0.3
    # Distances reach a plateau where doubling the rank raises them by under this ratio.
    plateau_ratio: float = 1.2
    plateau_fraction: float = 0.9  # of that distance, within which frames correlate
    max_displacement: float = 0.5  # Å, RMS; a liquid or a molecule has no plateau


@dataclass(frozen=True)
class StatisticsHyperparameters:
    sample_atom_count: int = 8_000  # determine the radial basis and feature scales
    max_frame_count: int = 10_000  # determine the reference energies and force scale
    force_scale_quantile: float = 0.75  # ignores both outliers and relaxed frames
    min_force_scale: float = 0.05  # eV/Å
    # 1/Å; converts energy residuals per atom to a force scale, if there are no forces.
    energy_to_force_scale: float = 10.0
    # Elements count as mixed if frames with unlike neighbors have this fraction of the
    # squared forces, each clipped to `max_mixing_force` times the force scale.
    min_mixed_fraction: float = 0.25
    max_mixing_force: float = 3.0
    max_repeat_count: int = 16  # of a small frame within one epoch
    max_epoch_growth: float = 1.2  # factor by which repeats may increase its atoms


@dataclass(frozen=True)
class CutoffHyperparameters:
    neighbor_count: int = 80  # mean number within the default cutoff
    bounds: tuple[float, float] = (5.0, 7.0)  # Å
    # A molecule has fewer neighbors: keep this fraction of its pairs within the radius.
    pair_fraction: float = 0.9
    search_radius: float = 7.5  # Å
    frame_count: int = 60


@dataclass(frozen=True)
class SizingHyperparameters:
    """Costs are nominal core-seconds, so machine load does not change the size."""

    default_core_seconds: float = 100  # for each element, with no --max-time
    pair_cost: float = 2.5e-6  # of an atom's Jacobian rows, for each neighbor
    pair_feature_cost: float = 1.7e-8  # and for each neighbor and feature
    pair_element_cost: float = 4e-7  # and for each neighbor and element
    # Of two layers, for each tensor product and each pair of atoms in a frame.
    tangent_cost: float = 5e-9
    filter_cost: float = 3.8e-11  # of an atom's update, for each entry of Λ
    factorization_cost: float = 7e-12  # of one update, times the parameter count cubed
    # Above this many parameters, the smallest default size is replaced by a reduced one
    # unless it has at most one parameter per force label, and time for enough updates.
    max_unconditional_parameters: int = 3_200
    min_update_count: int = 30
    # Two layers are the default if atoms have few nearest neighbors, as in molecules,
    # and if data and time suffice for this many scalar channels.
    two_layer_coordination_limit: float = 3.0  # exclusive
    first_shell_ratio: float = 1.3  # to the distance of an atom's nearest neighbor
    min_two_layer_width: int = 5


@dataclass(frozen=True)
class EKFHyperparameters:
    # The filter retains this fraction of the processed atoms, plus a constant number.
    window_fraction: float = 0.25
    # Two layers are far from linear in their parameters, and need more linearizations.
    two_layer_window_fraction: float = 0.07
    averaging_start: float = 0.8  # of a timed run; `window_fraction` applies from here
    initial_window_atoms: float = 200.0
    # Neighboring atoms share the model's systematic error, so labels carry less
    # information than their number implies, and repeated epochs begin to overfit. The
    # prior therefore counts once per processed epoch, up to this weight.
    max_prior_weight: float = 6.0
    # Each bound of the batch size is the larger of a constant and a parameter fraction.
    min_batch_atoms: float = 60.0
    min_batch_atoms_per_parameter: float = 0.04
    max_batch_atoms: float = 1000.0
    max_batch_atoms_per_parameter: float = 0.5
    max_holdout_passes: int = 3  # over the held-out frames, during finalization
    # Structures like unseen frames: training frames with random displacements, Å.
    probe_displacement: float = 0.04
    probe_atom_count: int = 400
    energy_refit_atoms: int = 60_000
    # Weights of the final updates that fit the energies of isolated atoms.
    isolated_atom_weights: tuple[float, ...] = (3, 30, 300)


@dataclass(frozen=True)
class FineTuningHyperparameters:
    # The model is refitted once updates have added this fraction of its atoms.
    max_added_fraction: float = 0.25
    # A limit on a refit must allow it to come within this factor of the best score.
    converged_score_ratio: float = 3.0
    total_atom_count: int = 30_000  # that the default number of epochs adds up to
    epoch_bounds: tuple[int, int] = (6, 25)
    first_epoch_batch_atoms: float = 300.0
    prior_std_factor: float = 0.03  # for parameters that come without a covariance
    # The energy zero is refitted if the energy errors per atom exceed
    # min_zero_offset + length · force RMSE + stds · calibrated std.
    min_zero_offset: float = 0.005  # eV/atom
    zero_tolerance_length: float = 0.25  # Å
    zero_tolerance_stds: float = 5.0
    extrapolation_tolerance: float = 2.0  # eV, added for each extrapolating atom
    familiar_tolerance_ratio: float = 1.5  # to the median, of the frames that decide
    zero_sample_atoms: int = 1_500


@dataclass(frozen=True)
class RLEKFHyperparameters:
    """The values of the paper."""

    force_update_count: int = 4  # per batch, after one energy update
    atoms_per_force_update: int = 6
    initial_forgetting_rate: float = 0.02  # 1 - λ
    forgetting_rate_decay: float = 0.9987  # per update


@dataclass(frozen=True)
class GradientHyperparameters:
    batch_atom_count: int = 120
    default_epoch_count: int = 100  # the learning rate schedule needs a known end
    warmup_update_count: int = 50
    final_rate_fraction: float = 0.002
    max_norm_ratio: float = 2.5  # gradients are clipped to this times their mean norm
    norm_averaging_updates: int = 100


@dataclass(frozen=True)
class EvaluationHyperparameters:
    initial_atom_count: int = 2_000  # of training frames, evaluated before training
    energy_score_weight: float = 8.0  # 1/Å; 1 meV/atom scores as this many meV/Å
    max_error_ratio: float = 3.0  # a frame scores at most this times the typical error
    # A frame is reported if its error exceeds both ratio · typical error and the floor.
    energy_outlier_ratio: float = 20.0
    energy_outlier_floor: float = 0.05  # eV/atom
    force_outlier_ratio: float = 10.0
    force_outlier_floor: float = 0.3  # eV/Å
    # A run fails if the ratio of final to initial errors reaches 1, or for
    # a trained initial model, this value.
    max_warm_start_ratio: float = 1.2
    min_validation_frames: int = 3  # for a verdict; fewer may all be mislabelled
    check_atom_count: int = 2_000
    # Errors are also compared with those of zero forces, if the labels exceed this
    # fraction of the force scale.
    min_label_fraction: float = 0.5


@dataclass(frozen=True)
class StoppingHyperparameters:
    # The length of a run without limits, in processed atoms per parameter and epochs.
    atoms_per_parameter_bounds: tuple[float, float] = (50, 120)
    epoch_bounds: tuple[int, int] = (2, 60)
    # The run has plateaued if the score fell by less than this over its last third.
    min_improvement: float = 0.015
    # A timed run lasts at least this many epochs, and this multiple of its best epoch.
    min_timed_epochs: int = 10
    best_epoch_ratio: float = 2.0
    # The run has diverged above divergence_ratio · initial score + divergence_offset.
    divergence_ratio: float = 30.0
    divergence_offset: float = 1.0  # eV/Å


@dataclass(frozen=True)
class TimeHyperparameters:
    """The cost model of `max_time`. An evaluation is one prediction with its errors."""

    saving_seconds: float = 2.2  # reserved for plots, files and interpreter exit
    checkpoint_time_fraction: float = 0.02
    max_overrun_fraction: float = 0.06  # of max_time, by finalization
    evaluation_cost_in_predictions: float = 1.5
    evaluation_cost_in_updates: float = 0.06  # until an evaluation has been timed
    jacobian_cost_in_evaluations: float = 15.0
    jacobian_cost_per_pair_type: float = 0.06  # in evaluations, in addition
    refit_cost_in_evaluations: float = 5.0
    final_evaluation_count: float = 5.0  # includes fitting the guard
    parameters_per_factorization_atom: float = 9.0  # factorizing costs N / 9 atoms
    max_update_cost_growth: float = 1.2  # limits the effect of one slow update
    max_resumed_fraction: float = 0.98  # a resumed schedule restarts beyond this


@dataclass(frozen=True)
class Hyperparameters(PosteriorHyperparameters):
    split: SplitHyperparameters = SplitHyperparameters()
    statistics: StatisticsHyperparameters = StatisticsHyperparameters()
    cutoff: CutoffHyperparameters = CutoffHyperparameters()
    ekf: EKFHyperparameters = EKFHyperparameters()
    fine_tuning: FineTuningHyperparameters = FineTuningHyperparameters()
    rlekf: RLEKFHyperparameters = RLEKFHyperparameters()
    gradient: GradientHyperparameters = GradientHyperparameters()
    evaluation: EvaluationHyperparameters = EvaluationHyperparameters()
    stopping: StoppingHyperparameters = StoppingHyperparameters()
    time: TimeHyperparameters = TimeHyperparameters()
    sizing: SizingHyperparameters = SizingHyperparameters()
    mtp: MomentTensorFamily = field(default_factory=MomentTensorFamily)
    two_layer: TwoLayerFamily = field(default_factory=TwoLayerFamily)
    dp: DeepPotentialFamily = field(default_factory=DeepPotentialFamily)

    def get_family(self, name: str, layer_count: int | None = None) -> ModelFamily:
        """Return the model family `name`, with any overridden values."""
        if layer_count == self.two_layer.layer_count:
            return self.two_layer
        return getattr(self, name, FAMILIES[name])


DEFAULT_HYPERPARAMETERS = Hyperparameters()

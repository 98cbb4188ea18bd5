"""The tuned constants of the posterior."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self


@dataclass(frozen=True)
class NoiseHyperparameters:
    """A tuple has one value each for energies, forces and stresses."""

    energy_length: float = 0.08  # Å; converts an energy residual to a force
    virial_length: float = 5.0  # Å; converts a virial residual to a force
    # Energies are scored per atom, so a small frame's counts up to this factor more.
    max_small_frame_factor: float = 2.0
    # Relative to the force scale; an exact fit must not overflow the information.
    min_relative_noise: float = 1e-3
    averaging_atom_counts: tuple[float, ...] = (2400, 600, 1200)  # of the variances
    min_atoms_per_frame: int = 50  # that a frame counts as in that average
    # Squared residuals enter the average clipped to this multiple of the variance.
    max_variance_ratio: float = 12.0
    # A frame is left out of it if its force RMSE exceeds this multiple of both the
    # force scale and the median of its batch.
    max_force_residual: float = 10.0
    # A frame is downweighted beyond this many RMS residuals.
    outlier_thresholds: tuple[float, ...] = (8, 4, 4)
    # A label has the noise level of the forces, unless its RMS is this many times it.
    noise_ratios: tuple[float, ...] = (6, 1, 1)


@dataclass(frozen=True)
class UpdateHyperparameters:
    # A step is halved until the loss of its batch is at most
    # max_loss_ratio · previous loss + loss_tolerance.
    max_loss_ratio: float = 1.5
    loss_tolerance: float = 1.0
    max_step_trials: int = 5
    # A step is shortened until its squared second-order error is at most this multiple
    # of the loss. That error is then corrected, to a fraction of the expected loss.
    max_nonlinearity: float = 2.0
    correction_tolerance: float = 0.05
    max_correction_count: int = 3
    correction_ridge: float = 10.0  # in squared noise levels
    sample_rows_per_parameter: float = 0.3  # force rows from which corrections are made
    sample_row_bounds: tuple[int, int] = (400, 3_000)
    energy_refit_weight: float = 2.0  # relative to all earlier energy measurements
    energy_refit_max_loss_ratio: float = 1.2  # no later update corrects this one


@dataclass(frozen=True)
class CalibrationHyperparameters:
    sample_count: int = 96  # posterior samples stored with a model
    atom_count: int = 4_000  # of the frames that the error bars are fitted to
    coverage: float = 0.95  # fraction of residuals within two standard deviations
    # Frames whose force RMSE exceeds this multiple of the typical one are excluded.
    outlier_ratio: float = 10.0
    # Candidate floors of the force error bars, relative to the mean raw std.
    relative_floors: tuple[float, ...] = (1e-3, 0.03, 0.1, 0.3)
    # Candidate weights of an atom's force against its neighbors'.
    own_force_shares: tuple[float, ...] = (0.15, 0.5)
    force_candidate_count: int = 6  # samples from which `forces_std` takes two
    energy_atom_count: int = 8_000  # of the frames that set the scale of energies
    # Errors on independent frames over those on training frames, in units of their std.
    unseen_energy_ratio: float = 1.6
    unseen_force_ratio: float = 1.2  # applies only if there are no validation frames
    energy_prior_weight: float = 8.0  # training frames count as so many held-out ones
    # Independent frames have a larger raw std than training frames, by up to this.
    energy_threshold_factor: float = 1.4
    min_energy_frame_count: int = 30  # fine-tuning on fewer keeps the earlier scale


@dataclass(frozen=True)
class GuardHyperparameters:
    sketch_size: int = 32  # the score is exact to about 1 / √(2 · size)
    displacement_std: float = 0.2  # Å; of the frames' copies in the Gram matrix
    displaced_weight: float = 0.1
    noise_length: float = 0.16  # Å; converts the force MAE to a site energy's noise
    # The score is 1 at this multiple of this quantile of frames' largest deviations,
    # each computed with the frame's fold left out.
    threshold_factor: float = 1.5
    threshold_quantile: float = 0.99
    fold_count: int = 5
    blocks_per_fold: int = 10  # of consecutive frames, which may be correlated
    # eV; a smaller RMS error τ of the baseline indicates narrow data, beyond which the
    # learned energy stays the better one. Let n = max(1, reference_residual / max τ).
    reference_residual: float = 0.2
    ceiling_height: float = 8.0  # times the larger of τ and that reference
    blend_onset: float = 1.2
    blend_ratio: float = 10.0  # times n²
    margin: float = 5.0  # times τ / n
    # Unlike atoms share the energy of their bonds arbitrarily. So with several elements
    # the floor is lower than in training, and the blend starts later.
    compound_floor_depth: float = 8.0  # times τ
    compound_onset: float = 3.0  # times n
    stiffnesses: tuple[float, ...] = (0.45, 0.6, 0.8, 1.0, 1.25)
    strain_weight: float = 0.1  # the strain at which its derivatives are compared
    baseline_atom_count: int = 3_000
    baseline_atoms_per_element: int = 500


@dataclass(frozen=True)
class SelectionHyperparameters:
    sketch_row_count: int = 8  # signed sums of Jacobian rows that represent a frame
    # Weight of a selected frame relative to a training frame. A second DFT calculation
    # would repeat the labels, so they are worth more than the noise level implies.
    selected_frame_weight: float = 10.0
    # Noise relative to the force scale, for a model that was trained without forces.
    default_relative_noise: float = 0.1


@dataclass(frozen=True)
class PosteriorHyperparameters:
    """Groups of constants. A single constant is addressed as "group.name"."""

    noise: NoiseHyperparameters = NoiseHyperparameters()
    update: UpdateHyperparameters = UpdateHyperparameters()
    calibration: CalibrationHyperparameters = CalibrationHyperparameters()
    guard: GuardHyperparameters = GuardHyperparameters()
    selection: SelectionHyperparameters = SelectionHyperparameters()

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the values saved in a model's record, and defaults for the others."""
        defaults = cls()
        saved = record.get("hyperparameters", {})
        names = saved.keys() & defaults.to_dict().keys()
        return defaults.override_values({name: saved[name] for name in names})

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data, keyed by "group.name"."""
        values = {}
        for group in fields(self):
            for name, value in vars(getattr(self, group.name)).items():
                values[f"{group.name}.{name}"] = (
                    list(value) if isinstance(value, tuple) else value
                )
        return values

    def override_values(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides`, such as {"noise.energy_length": 0.1}."""
        result = self
        for key, value in overrides.items():
            group, name = key.split(".")
            change = {name: tuple(value) if isinstance(value, list) else value}
            result = replace(
                result, **{group: replace(getattr(result, group), **change)}
            )
        return result

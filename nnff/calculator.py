"""The ASE calculator."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator as AseCalculator
from ase.calculators.calculator import PropertyNotImplementedError, all_changes
from ase.outputs import Properties, all_outputs

from nnff.data.checks import MAX_LENGTH, compute_periodic_volume
from nnff.data.neighbors import PairFinder
from nnff.errors import ExtrapolationWarning, InputError
from nnff.graph.batches import check_overlaps, get_species
from nnff.graph.structures import StructureBatch
from nnff.hardware import choose_device
from nnff.model import Model, resolve_model
from nnff.models.architecture import describe_unseen_pairs
from nnff.models.heat_flux import compute_virial_heat_flux
from nnff.models.potential import Potential
from nnff.models.prediction import PerAtomResults, predict_per_atom
from nnff.storage.files import PathLike
from nnff.uncertainty.error_bars import StdEstimator
from nnff.uncertainty.extrapolation.messages import (
    describe_high_score,
    describe_unseen_composition,
)

SKIN = 0.5  # Å; the neighbor search is repeated once an atom has moved half of it
# eV/Å. Below this force, the energy change of a relaxation step approaches the
# float32 roundoff of the total energy, and line searches fail.
NEAR_MINIMUM_FORCE = 0.1
PRECISIONS = ("auto", "float32", "float64")
STD_PROPERTIES = ("forces_std", "energy_std")
HEAT_FLUX_PROPERTIES = ("heat_flux", "virial_heat_flux")
SOURCE_LOCATION = "The structure"


class Calculator(AseCalculator):
    """An ASE calculator for a `Model`, or for the path of a model file.

    `precision="auto"` is float32, except that a structure with no force component
    above NEAR_MINIMUM_FORCE is evaluated in float64. Totals are always float64.

    `extrapolation_score` (atom_count,) is at most 1 within the training data. The first
    structure that is clearly outside gives an `ExtrapolationWarning`.

    `forces_std` (atom_count, 3), `energy_std`, `heat_flux` (3,) and
    `virial_heat_flux` (3,) are computed only when requested with `get_property`.
    """

    implemented_properties = [  # noqa: RUF012
        *("energy", "free_energy", "energies", "forces", "stress", "stresses"),
        "extrapolation_score",
        *STD_PROPERTIES,
        *HEAT_FLUX_PROPERTIES,
    ]
    default_parameters = {"device": "auto", "precision": "auto"}  # noqa: RUF012

    def __init__(
        self,
        model: Model | PathLike,
        device: str = "auto",
        precision: str = "auto",
        *,
        atoms: Atoms | None = None,
        label: str | None = None,
        directory: PathLike = ".",
        **keywords: Any,
    ) -> None:
        self._model = resolve_model(model)
        super().__init__(atoms=atoms, label=label, directory=directory)
        self.set(device=device, precision=precision, **keywords)

    @property
    def model(self) -> Model:
        return self._model

    @model.setter
    def model(self, model: Model | PathLike) -> None:
        self.set(model=model)

    def set(self, **keywords: Any) -> dict[str, Any]:
        """Change `model`, `device` or `precision`, and discard the cached results."""
        if unknown := keywords.keys() - {"model", *self.default_parameters}:
            raise InputError(
                f"nnff.Calculator has no keyword {', '.join(sorted(unknown))}. Its "
                "keywords are model, device and precision."
            )
        model = resolve_model(keywords.pop("model", self._model))
        parameters = self.parameters | keywords
        if parameters["precision"] not in PRECISIONS:
            raise InputError(
                f"precision is {parameters['precision']!r}; expected one of "
                f"{', '.join(PRECISIONS)}."
            )
        choose_device(parameters["device"])
        self._model = model
        self._clear_caches()
        self.reset()
        return super().set(**keywords)

    def _clear_caches(self) -> None:
        self._potentials: dict[str, Potential] = {}  # by precision
        self._std_estimators: dict[str, StdEstimator] = {}
        self._pair_finder = PairFinder(self._model.cutoff, SKIN)
        self._last_precision = "float32"
        self._issued_warnings: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches that cannot be copied or sent to another process."""
        return vars(self) | dict.fromkeys(
            ["_potentials", "_std_estimators", "_pair_finder"]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.parameters = self.parameters.copy()  # `copy.copy` would share them
        self._clear_caches()

    def check_state(self, atoms: Atoms, tol: float = 0) -> list[str]:
        """Compare exactly: ASE's comparison is slower than a small molecule's model."""
        if self.atoms is None:
            return list(all_changes)
        return [
            name
            for name in ("positions", "numbers", "cell", "pbc")
            if not np.array_equal(getattr(self.atoms, name), getattr(atoms, name))
        ]

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> Any:
        if name not in HEAT_FLUX_PROPERTIES:
            return super().get_property(name, atoms, allow_calculation)
        # The flux is never cached: it depends on momenta, which `check_state` ignores.
        if not allow_calculation:
            return None
        if atoms is None:
            raise InputError(
                f"{name} depends on the current velocities. Pass the atoms: "
                f"get_property({name!r}, atoms)."
            )
        return self._compute_heat_flux(atoms)[name]

    def export_properties(self) -> dict[str, Any]:
        """Return copies of the results. ASE's `Properties` rejects unknown names."""
        standard = {
            name: self.results[name] for name in all_outputs & self.results.keys()
        }
        return deepcopy(dict(Properties(standard)) | self.results)

    def calculate_properties(
        self, atoms: Atoms, properties: Sequence[str]
    ) -> dict[str, Any]:
        requested = {name: self.get_property(name, atoms) for name in properties}
        self.get_property("energy", atoms)
        return self.export_properties() | requested

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        self.results = {}  # an exception must not leave those of another structure
        if atoms is not None:
            self.atoms = atoms.copy()
        if self.atoms is None:
            raise InputError("The calculator has no structure. Pass the atoms.")
        requested = set(properties or ())
        structures, volume = self._create_batch(self.atoms)
        if not volume and requested & {"stress", "stresses"}:
            raise PropertyNotImplementedError("Stress needs a cell with a volume.")

        with _isolate_torch_modes():
            per_atom = self._predict_per_atom(structures, self.atoms)
            energy = float(per_atom.energies.sum())
            results: dict[str, Any] = {
                "energy": energy,
                "free_energy": energy,
                "energies": per_atom.energies,
                "forces": per_atom.forces,
                "extrapolation_score": per_atom.extrapolation_scores,
            }
            potential = self._get_potential(self._last_precision)
            scores = per_atom.extrapolation_scores
            self._warn_once(describe_high_score(potential, structures, scores), "score")
            if "numbers" in system_changes:
                self._warn_once(describe_unseen_composition(potential, structures))
            if volume:
                results["stresses"] = per_atom.strain_derivatives / volume
                results["stress"] = np.einsum("as->s", results["stresses"])
            if "forces_std" in requested:
                estimator = self._get_std_estimator()
                results["forces_std"] = estimator.compute_force_std(
                    structures, per_atom
                )
            if "energy_std" in requested:
                std = self._get_std_estimator().compute_energy_std(structures, per_atom)
                results["energy_std"] = float(std[0])
        self.results = results

    def _create_batch(self, atoms: Atoms) -> tuple[StructureBatch, float]:
        """Return the pair list of `atoms`, and the cell volume or 0."""
        architecture = self._model.architecture
        species = get_species(
            atoms.numbers, architecture.atomic_numbers, SOURCE_LOCATION
        )
        volume = _compute_checked_volume(atoms)
        pairs = self._pair_finder.find(atoms.positions, atoms.cell.array, atoms.pbc)
        structures = StructureBatch.from_pairs(species, pairs, volume)
        self._warn_once(describe_unseen_pairs(architecture, structures))
        return structures, volume

    def _warn_once(self, message: str, key: str = "") -> None:
        """Messages count as one if they have the same `key`, or else text."""
        if message and (key or message) not in self._issued_warnings:
            warnings.warn(message, ExtrapolationWarning, stacklevel=2)
            self._issued_warnings.append(key or message)

    def _get_potential(self, precision: str) -> Potential:
        if precision not in self._potentials:
            device = choose_device(self.parameters["device"])
            self._potentials[precision] = self._model.create_potential(
                device, precision
            )
        return self._potentials[precision]

    def _get_std_estimator(self) -> StdEstimator:
        precision = self._last_precision
        if precision not in self._std_estimators:
            self._std_estimators[precision] = StdEstimator(
                self._get_potential(precision), self._model.require_uncertainty()
            )
        return self._std_estimators[precision]

    def _predict_per_atom(
        self, structures: StructureBatch, atoms: Atoms
    ) -> PerAtomResults:
        """Predict in the configured precision, and record it in `_last_precision`."""
        is_automatic = self.parameters["precision"] == "auto"
        if not is_automatic:
            self._last_precision = self.parameters["precision"]
        per_atom = predict_per_atom(
            self._get_potential(self._last_precision), structures
        )
        if not np.isfinite(per_atom.energies.sum() + per_atom.forces.sum()):
            pairs = self._pair_finder.find(atoms.positions, atoms.cell.array, atoms.pbc)
            check_overlaps(pairs, SOURCE_LOCATION)
            raise InputError("The structure has no finite energy. Check its positions.")
        if not is_automatic:
            return per_atom
        # Consecutive structures are similar, so a second evaluation is rare.
        precision = _choose_precision(atoms, per_atom.forces)
        if precision == self._last_precision:
            return per_atom
        self._last_precision = precision
        return predict_per_atom(self._get_potential(precision), structures)

    def _compute_heat_flux(self, atoms: Atoms) -> dict[str, np.ndarray]:
        """Return J = d/dt Σ_i r_i E_i and its virial term, in eV Å per ASE time unit.

        With U_i the site energy and E_i = U_i + m_i v_i² / 2:

            J = Σ_i E_i v_i + Σ_ik (r_i - r_k) (∂U_i/∂r_k · v_k)
        """
        site_energies = self.get_property("energies", atoms)
        structures, _ = self._create_batch(atoms)
        velocities = atoms.get_velocities()
        with _isolate_torch_modes():
            potential = self._get_potential(self._last_precision)
            if not potential.supports_chunks:
                raise PropertyNotImplementedError(
                    "The heat flux needs site energies that depend only on their own "
                    "pairs and on the states of their neighbors."
                )
            virial_flux = compute_virial_heat_flux(potential, structures, velocities)
        kinetic_energies = 0.5 * np.vecdot(atoms.get_momenta(), velocities)
        convective_flux = (site_energies + kinetic_energies) @ velocities
        return {
            "heat_flux": convective_flux + virial_flux,
            "virial_heat_flux": virial_flux,
        }


@contextmanager
def _isolate_torch_modes() -> Iterator[None]:
    """Suspend the caller's inference mode, `no_grad` and reduced-precision autocast."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def constrain_forces(atoms: Atoms, forces: np.ndarray) -> np.ndarray:
    """Return a copy of `forces` with the constraints of `atoms` applied."""
    constrained_forces = forces.copy()
    for constraint in atoms.constraints:
        constraint.adjust_forces(atoms, constrained_forces)
    return constrained_forces


def _choose_precision(atoms: Atoms, forces: np.ndarray) -> str:
    """Return float64 if the forces that an optimizer would see are all small."""
    is_near_minimum = np.abs(constrain_forces(atoms, forces)).max() < NEAR_MINIMUM_FORCE
    return "float64" if is_near_minimum else "float32"


def _compute_checked_volume(atoms: Atoms) -> float:
    """Return the cell volume or 0. Reject input that the neighbor search cannot use."""
    if not len(atoms):
        raise InputError("The structure has no atoms.")
    if not abs(atoms.positions).max() + abs(atoms.cell.array).max() < MAX_LENGTH:
        raise InputError("The structure has a position or a cell that is not finite.")
    if not atoms.pbc.any():
        return atoms.cell.volume if atoms.cell.array.any() else 0.0
    return compute_periodic_volume(atoms.cell.array, atoms.pbc, SOURCE_LOCATION)

"""One force evaluation: read LAMMPS's state, run the model, and write the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nnff.errors import InputError
from nnff.export.lammps_pair import checks, kernels
from nnff.export.lammps_pair.block_evaluation import (
    CenterResults,
    RankArrays,
    evaluate_rank,
)
from nnff.export.lammps_pair.c_library import LammpsLibrary, NeighborList
from nnff.export.lammps_pair.checks import FLUX_FIX_ID, SCORE_FIX_ID
from nnff.export.lammps_pair.cpp_binding import (
    PairBinding,
    get_sub_style_index,
    get_virial_tally_function,
)
from nnff.export.lammps_pair.ghost_exchange import AtomIdExchange
from nnff.export.lammps_pair.message_evaluation import evaluate_rank_with_messages
from nnff.export.lammps_pair.precision import PRECISION_VARIABLE, PrecisionPolicy
from nnff.export.lammps_types import check_units
from nnff.model import Model
from nnff.models.guard import WARNING_SCORE
from nnff.models.messages.potential import MessagePotential
from nnff.models.potential import Potential

GROUP_ALL_BIT = 1  # of an atom's group mask


@dataclass
class _RunState:
    """Valid for one command that computes forces, such as `run` or `minimize`."""

    sub_style_index: int  # among the mliap styles of a hybrid
    list_index: int  # of the model's neighbor list
    precision_policy: PrecisionPolicy


class ForceDriver:
    """Runs one model in one LAMMPS instance. Every rank calls it, also with no atoms.

    `data` is ML-IAP's `MLIAPDataPy`, whose arrays exist only if the rank has atoms.
    """

    def __init__(self, model: Model, binding: PairBinding) -> None:
        self._model, self._binding = model, binding
        self._library = LammpsLibrary(binding.lammps_address)
        self._instance = self._library.instance
        self._potentials: dict[str, Potential] = {}  # by precision
        self._issued_warnings: set[str] = set()  # by category
        self._run: _RunState | None = None

    def compute_forces(self, data: Any) -> None:
        if self._run is None or self._binding.needs_setup:
            self._run = self._set_up_run(data)
        run = self._run
        step = self._instance.extract_global("ntimestep")
        is_trial = step == run.precision_policy.last_step  # Monte Carlo may reject it
        precision = run.precision_policy.choose_precision(
            step, is_dynamics=self._instance.is_running, needs_energy=bool(data.eflag)
        )
        neighbor_list = self._library.read_neighbor_list(
            run.list_index, data.nlistatoms
        )
        center_indices, arrays = neighbor_list.center_indices, self._get_arrays(data)
        with self._raise_on_all_ranks():
            results = self._evaluate_rank(precision, neighbor_list, arrays)
            self._check_finite(results, center_indices, step)

        self._write_energies(data, results.energies, center_indices)
        if arrays.stress_virials is not None:
            kernels.tally_virials(
                get_virial_tally_function(),
                self._binding.pair_address,
                arrays.stress_virials,
            )
        if arrays.flux_virials is not None:
            self._write_flux_virials(arrays.flux_virials, data.nlocal)
        if self._instance.has_id("fix", SCORE_FIX_ID):
            scores = self._library.get_fix_array(SCORE_FIX_ID, data.nlocal)
            if run.sub_style_index == 0:  # a hybrid keeps the highest of its models
                scores[:] = 0
            np.maximum.at(scores, center_indices, results.extrapolation_scores)
        if not is_trial:
            self._warn_of_extrapolation(results, center_indices, step)

    def _set_up_run(self, data: Any) -> _RunState:
        """Find the neighbor list and check the settings, which a run cannot change."""
        with self._raise_on_all_ranks():
            check_units(self._instance.extract_global("units"))
            checks.check_output_fixes(self._library)
            checks.check_heat_flux_compute(self._binding)
            setting = "auto"
            if self._instance.has_id("variable", PRECISION_VARIABLE):
                setting = self._instance.extract_variable(PRECISION_VARIABLE)
            index = get_sub_style_index(self._binding)
            run = _RunState(
                sub_style_index=index,
                list_index=self._instance.find_pair_neighlist("mliap", nsub=index + 1),
                precision_policy=PrecisionPolicy(setting),
            )
            checks.check_element_order(
                self._library, self._get_arrays(data).species, self._model.elements
            )
            if data.nlistatoms:
                checks.check_special_bonds(
                    self._library, data.iatoms[: data.nlistatoms]
                )
        if self._run is None and setting == "auto" and self._instance.is_running:
            self._load_float32_kernels(data, run.list_index)
        self._binding.needs_setup = False
        return run

    def _load_float32_kernels(self, data: Any, list_index: int) -> None:
        """Evaluate once, so that Numba's start-up is not in LAMMPS's loop time."""
        center_count = data.nlistatoms
        if not isinstance(self._get_potential("float32"), MessagePotential):
            center_count = min(center_count, 1)  # it needs no states of other centers
        neighbor_list = self._library.read_neighbor_list(list_index, center_count)
        arrays = self._get_arrays(data)
        arrays.forces = np.zeros_like(arrays.forces)
        with self._raise_on_all_ranks():
            self._evaluate_rank("float32", neighbor_list, arrays)

    def _evaluate_rank(
        self, precision: str, neighbor_list: NeighborList, arrays: RankArrays
    ) -> CenterResults:
        potential = self._get_potential(precision)
        if isinstance(potential, MessagePotential):
            return evaluate_rank_with_messages(
                potential, neighbor_list, arrays, self._library
            )
        return evaluate_rank(potential, neighbor_list, arrays)

    def _get_potential(self, precision: str) -> Potential:
        if precision not in self._potentials:
            self._potentials[precision] = self._model.create_potential("cpu", precision)
        return self._potentials[precision]

    @contextmanager
    def _raise_on_all_ranks(self) -> Iterator[None]:
        """LAMMPS deadlocks if an exception reaches it on only some of its ranks."""
        local_messages = []
        try:
            yield
        except InputError as error:
            local_messages.append(str(error))
        if messages := self._library.all_gather(local_messages):
            self._library.write_to_log(messages[0])
            raise InputError(messages[0])

    def _get_arrays(self, data: Any) -> RankArrays:
        atom_count = data.ntotal
        needs_flux = self._instance.has_id("fix", FLUX_FIX_ID)
        return RankArrays(
            positions=self._library.get_atom_array("x", atom_count, 3),
            species=data.elems if atom_count else np.empty(0, np.int32),
            forces=self._library.get_atom_array("f", atom_count, 3),
            stress_virials=np.zeros((atom_count, 3, 3)) if data.vflag else None,
            flux_virials=np.zeros((atom_count, 3, 3)) if needs_flux else None,
        )

    def _get_atom_id(self, atom_index: int) -> int:
        return int(self._library.get_atom_array("id", atom_index + 1)[atom_index])

    def _check_finite(
        self, results: CenterResults, center_indices: np.ndarray, step: int
    ) -> None:
        if not (is_finite := np.isfinite(results.energies)).all():
            atom_id = self._get_atom_id(center_indices[is_finite.argmin()])
            raise InputError(
                f"At step {step}, the energy of atom {atom_id} is not finite. Check "
                "for overlapping atoms, and for a timestep that is too long."
            )

    def _write_energies(
        self, data: Any, energies: np.ndarray, center_indices: np.ndarray
    ) -> None:
        if len(energies):
            # For a trial deletion, `fix gcmc` removes an atom from the neighbor list
            # and from group all. Its isolated-atom energy must leave the total too.
            masks = self._library.get_atom_array("mask", data.nlocal)[center_indices]
            energies[masks & GROUP_ALL_BIT == 0] = 0
            data.eatoms = energies
        data.energy = float(energies.sum())

    def _write_flux_virials(self, virials: np.ndarray, local_count: int) -> None:
        atom_ids = self._library.get_atom_ids(len(virials))
        with self._raise_on_all_ranks():
            exchange = AtomIdExchange(self._library, *np.split(atom_ids, [local_count]))
        sums = exchange.sum_ghost_rows(torch.from_numpy(virials.reshape(-1, 9)))
        self._library.get_fix_array(FLUX_FIX_ID, local_count, 9)[:] = sums.numpy()

    def _warn_of_extrapolation(
        self, results: CenterResults, center_indices: np.ndarray, step: int
    ) -> None:
        """Issue each category of warning once, from whichever rank has the cause."""
        messages = {}
        if results.unseen_pairs_message:
            messages["unseen pairs"] = results.unseen_pairs_message
        scores = results.extrapolation_scores
        if scores.max(initial=0) > WARNING_SCORE:
            atom_id = self._get_atom_id(center_indices[scores.argmax()])
            messages["score"] = (
                f"At step {step}, atom {atom_id} has an extrapolation score of "
                f"{scores.max():.3g}, above {WARNING_SCORE:g}. Its environment is "
                "outside the training data, so results may be wrong. Label such "
                "frames and retrain; see nnff select. This is reported only once."
            )
        new_messages = [
            item for item in messages.items() if item[0] not in self._issued_warnings
        ]
        for category, message in dict(self._library.all_gather(new_messages)).items():
            self._issued_warnings.add(category)
            self._library.write_to_log(message)

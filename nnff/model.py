"""The trained model of the public API, and its files."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from nnff.distributed import SINGLE_PROCESS, ProcessGroup
from nnff.errors import InputError
from nnff.models.architecture import Architecture
from nnff.models.guard import ExtrapolationGuard
from nnff.models.moments.checks import check_shape
from nnff.models.potential import Potential
from nnff.serialization import schema
from nnff.serialization.migrations import read_container
from nnff.storage.container import (
    Tree,
    get_file_type,
    load_arrays,
    translate_read_errors,
    write_container,
)
from nnff.storage.files import PathLike, write_atomically
from nnff.storage.outputs import check_writable, is_vacant
from nnff.uncertainty.error_bars import Uncertainty


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A potential with its uncertainty and the record of its training."""

    architecture: Architecture
    parameters: np.ndarray  # (parameter_count,)
    prior_std: np.ndarray  # (parameter_count,) before any data
    guard: ExtrapolationGuard | None = None
    uncertainty: Uncertainty | None = None
    record: dict[str, Any] = field(default_factory=dict)  # settings and errors
    # The filter's state, for fine-tuning and selection; or the file that may hold it.
    covariance: Tree | Path | None = None

    def __repr__(self) -> str:
        return (
            f"<nnff.Model {self.kind}: {' '.join(self.elements)}, cutoff "
            f"{self.cutoff:g} Å, {len(self.parameters):,} weights>"
        )

    @property
    def elements(self) -> list[str]:
        return [chemical_symbols[number] for number in self.architecture.atomic_numbers]

    @property
    def cutoff(self) -> float:
        return self.architecture.cutoff

    @property
    def kind(self) -> str:
        return self.architecture.family.name

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The columns of `history.csv`, with NaN for an error that was not measured."""
        rows = self.record.get("history", [])
        names = dict.fromkeys(name for row in rows for name in row)
        return {
            name: np.array([row.get(name) for row in rows], dtype=float)
            for name in names
        }

    @property
    def unseen_pairs(self) -> list[str]:
        """Pairs of elements that were never within the cutoff in training."""
        unseen = np.argwhere(np.triu(np.isinf(self.architecture.min_pair_distances)))
        return [f"{self.elements[a]}-{self.elements[b]}" for a, b in unseen]

    def create_potential(
        self,
        device: torch.device | str = "cpu",
        precision: str = "float32",
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Potential:
        parameters = torch.tensor(
            self.parameters, dtype=getattr(torch, precision), device=device
        )
        return self.architecture.create_potential(parameters, self.guard, process_group)

    def require_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InputError(
                "This model has no uncertainty, which comes from the Kalman filter's "
                "covariance at the end of a run. Train to the end with --optimizer ekf."
            )
        return self.uncertainty

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model and, if it has one, its covariance beside it.

        The covariance file holds training frames, for fine-tuning. The model has none.
        A model at `path` is replaced, and any other file only with `overwrite`.
        """
        covariance, covariance_path = self.read_covariance(), _get_covariance_path(path)
        _check_replaceable(path, "model", overwrite)
        if covariance is not None:
            _check_replaceable(covariance_path, "covariance", overwrite)
        # Both files are complete before either replaces an earlier one.
        with write_atomically(path) as temporary_path:
            write_container(temporary_path, "model", self.as_tree())
            if covariance is not None:
                tree = {"weights": self.parameters, "trainer": covariance}
                write_container(covariance_path, "covariance", tree)

    def read_covariance(self) -> Tree | None:
        """Return the filter's state, unless its file is absent or another model's."""
        if not isinstance(self.covariance, Path):
            return self.covariance
        if not self.covariance.exists():
            return None
        tree = read_container(self.covariance, "covariance")
        if not np.array_equal(tree["weights"], self.parameters):
            return None
        return tree["trainer"]

    def as_tree(self) -> Tree:
        return {
            "architecture": schema.encode_architecture(self.architecture),
            "guard": self.guard and schema.encode_guard(self.guard),
            "uncertainty": self.uncertainty
            and schema.encode_uncertainty(self.uncertainty),
            "weights": self.parameters,
            "prior": self.prior_std,
            "record": self.record,
        }

    @classmethod
    def from_tree(cls, tree: Tree, covariance: Path | None = None) -> "Model":
        tree = load_arrays(tree)
        model = cls(
            schema.decode_architecture(tree["architecture"]),
            tree["weights"],
            tree["prior"],
            tree["guard"] and schema.decode_guard(tree["guard"]),
            tree["uncertainty"] and schema.decode_uncertainty(tree["uncertainty"]),
            dict(tree["record"]),
            covariance,
        )
        parameter_count = sum(model.architecture.layer_sizes)
        check_shape("weights", model.parameters.shape, (parameter_count,))
        if not np.isfinite(model.parameters).all():
            raise ValueError("weights has values that are not finite")
        return model


def load(path: PathLike) -> Model:
    """Read a model written by `nnff train` or `Model.save`."""
    if Path(path).is_dir():
        raise InputError(
            f"{path}: is a directory. Give a model file, such as "
            f"{Path(path, 'model.h5')}."
        )
    tree = read_container(path, "model")
    with translate_read_errors(path, "model"):
        model = Model.from_tree(tree, _find_covariance_path(path))
    if model.record.get("status") == "failed":
        warnings.warn(
            f"{path}: the run that wrote this model failed, so it may be little better "
            "than an untrained one. nnff inspect shows its errors.",
            stacklevel=2,
        )
    return model


def resolve_model(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else load(model)


def _get_covariance_path(model_path: PathLike) -> Path:
    """Return NAME.covariance.h5 for NAME.h5, and else the whole name + .covariance.

    No two models share the result, whatever dots their names have.
    """
    path = Path(model_path).resolve()
    if path.suffix == ".h5":
        return path.with_suffix(".covariance.h5")
    return path.with_name(f"{path.name}.covariance")


def _find_covariance_path(model_path: PathLike) -> Path:
    """Format version 1 replaced any suffix, and did not follow symbolic links."""
    path = _get_covariance_path(model_path)
    version_1_path = Path(model_path).absolute().with_suffix(".covariance.h5")
    return version_1_path if version_1_path.exists() and not path.exists() else path


def _check_replaceable(path: PathLike, file_type: str, overwrite: bool) -> None:
    check_writable(path)
    if not (overwrite or is_vacant(path) or get_file_type(path) == file_type):
        raise InputError(
            f"{path}: exists, and is not an nnff {file_type}. Choose another name, or "
            "replace it with overwrite=True."
        )

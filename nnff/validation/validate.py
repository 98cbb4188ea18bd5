"""`nnff.validate`: safety checks of a model, and the properties of given structures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ase import Atoms

from nnff.calculator import Calculator
from nnff.data.dataset import Dataset
from nnff.data.frames import Frame
from nnff.data.options import ReadOptions
from nnff.data.reading import Sources, read_frames
from nnff.data.writing import write_frames
from nnff.errors import ExtrapolationWarning, InputError, translate_exceptions
from nnff.evaluation.plots import check_plot_path
from nnff.graph.batches import BatchLoader
from nnff.model import Model, resolve_model
from nnff.models.guard import WARNING_SCORE
from nnff.progress import create_bar
from nnff.storage.files import PathLike
from nnff.storage.outputs import check_output, protect_output
from nnff.validation import safety
from nnff.validation.cells import open_vacuum_directions
from nnff.validation.criteria import Check, Failure
from nnff.validation.ensemble import Ensemble, create_ensemble
from nnff.validation.plots import draw_validation
from nnff.validation.properties import StructureProperties, compute_properties
from nnff.validation.reference import Reference, resolve_reference
from nnff.validation.scans import VolumeScan

DEFAULT_TRIAL_COUNT = 20
# A trajectory given by mistake would take hours.
MAX_STRUCTURE_COUNT = 20
MAX_ATOM_COUNT = 2_000


@dataclass(frozen=True, repr=False)
class Validation:
    checks: tuple[Check, ...]
    scans: tuple[VolumeScan, ...]
    structures: tuple[StructureProperties, ...]  # one for each structure given

    @property
    def failures(self) -> list[Failure]:
        return [failure for check in self.checks for failure in check.failures]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        outcome = "passed" if self.passed else f"{len(self.failures)} failures"
        return f"<Validation: {outcome}, {len(self.structures)} structures>"


def validate(
    model: Model | PathLike,
    structures: Sources | None = None,
    *,
    reference: Reference | None = None,
    plot: PathLike | None = None,
    output: PathLike | None = None,
    trials: int = DEFAULT_TRIAL_COUNT,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool | None = None,
    **read_options: str | None,
) -> Validation:
    """Search `model` for holes, and compute the properties of each of `structures`.

    `reference` is an ASE calculator, a function that returns one, or "MODULE:NAME".
    `trials` is the number of random cells. If a check fails, its structures are written
    to `output`.
    """
    if trials < 0 or seed < 0:
        raise InputError(
            f"trials is {trials} and seed {seed}; neither may be negative."
        )
    inputs = [model, structures]
    if plot is not None:
        check_plot_path(plot)
        if output is not None and Path(output).resolve() == Path(plot).resolve():
            raise InputError(
                f"{plot}: is both the plot and the output. Give two names."
            )
    for path in plot, output:
        if path is not None:
            check_output(path, "validate", inputs=inputs, overwrite=overwrite)
    model = resolve_model(model)
    given = _read_structures(structures, model, ReadOptions(**read_options))
    reference_calculator = None if reference is None else resolve_reference(reference)
    calculator = Calculator(model, device, precision="float64")
    ensemble = create_ensemble(model, device) if given else None

    step_count = len(given) + safety.STEP_COUNT
    with (
        create_bar(progress, total=step_count) as bar,
        _ignore_extrapolation(),
    ):
        results = []
        for atoms in given:
            properties = _compute_model_properties(calculator, atoms, ensemble)
            if reference_calculator is not None:
                with translate_exceptions(
                    f"The reference calculator failed for {properties.formula}",
                    "It must give energies, forces and, for a crystal, stresses.",
                ):
                    expected = compute_properties(reference_calculator, atoms)
                properties = replace(properties, reference=expected)
            results.append(properties)
            bar.update()
        calculator.set(precision="float32")
        relaxed = [properties.atoms for properties in results]
        report = safety.check_safety(calculator, relaxed, trials, seed, bar.update)

    validation = Validation(report.checks, report.scans, tuple(results))
    if output is not None and validation.failures:
        with protect_output(output, "validate", overwrite=overwrite):
            write_frames(_convert_to_frames(validation.failures), output)
    if plot is not None:
        with protect_output(plot, "validate", overwrite=overwrite):
            draw_validation(validation.scans, validation.structures, plot)
    return validation


@contextmanager
def _ignore_extrapolation() -> Iterator[None]:
    """The checks leave the training data on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExtrapolationWarning)
        yield


def read_input_structures(
    sources: Sources, options: ReadOptions, remedy: str
) -> Dataset:
    """Read structures to simulate, and refuse too many or too large ones."""
    dataset = read_frames(sources, options, labelled=False)
    if len(dataset) > MAX_STRUCTURE_COUNT or dataset.sizes.max() > MAX_ATOM_COUNT:
        raise InputError(
            f"There are {len(dataset):,} structures of up to {dataset.sizes.max():,} "
            f"atoms; the limits are {MAX_STRUCTURE_COUNT} and {MAX_ATOM_COUNT:,}. "
            f"{remedy}"
        )
    return dataset


def _read_structures(
    sources: Sources | None, model: Model, options: ReadOptions
) -> list[Atoms]:
    if sources is None or (isinstance(sources, list | tuple) and not sources):
        return []
    dataset = read_input_structures(
        sources,
        options,
        remedy="Give unit cells or molecules, and use nnff eval for a data set.",
    )
    loader = BatchLoader(dataset, model.architecture.atomic_numbers, model.cutoff)
    loader.load_batch(range(len(dataset)))  # refuses unknown elements and overlaps
    structures = [open_vacuum_directions(frame.to_atoms()) for frame in dataset]
    for atoms in structures:
        atoms.set_constraint()  # they would hide forces from the finite differences
    return structures


def _compute_model_properties(
    calculator: Calculator, atoms: Atoms, ensemble: Ensemble | None
) -> StructureProperties:
    properties = compute_properties(calculator, atoms, ensemble)
    score = calculator.get_property("extrapolation_score", properties.atoms).max()
    if score > WARNING_SCORE and calculator.model.guard is not None:
        note = (
            f"It is outside the training data: its extrapolation_score is {score:.3g}."
        )
        return replace(properties, notes=(*properties.notes, note))
    return properties


def _convert_to_frames(failures: list[Failure]) -> Iterator[Frame]:
    for failure in failures:
        atoms = failure.atoms
        frame = Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)
        metadata = replace(frame.metadata, info={"reason": failure.reason})
        config_type = failure.check.replace(" ", "_")
        yield replace(frame, config_type=config_type, metadata=metadata)

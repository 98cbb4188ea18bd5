"""Refits, and the growth of a model whose own error exceeds that of the data."""

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import nnff
from nnff.active_learning.capacity import Capacity, increase_size
from nnff.active_learning.learner import Learner
from nnff.active_learning.refitting import RefitSchedule, refit_model
from nnff.config import Settings
from nnff.data.reading import read_frames
from nnff.training.warm_start import get_radial_basis
from tests.active_learning.references import TINY_MODEL
from tests.samples import make_labelled_alloys

SCHEDULE = RefitSchedule(growth=2.0, atom_budget=0, epoch_bounds=(8, 8))


def create_oscillating_dimers(count):
    """E = 0.05 sin(22 r), which has more nodes than the default radial basis."""
    frames = []
    for distance in np.random.default_rng(0).uniform(2.0, 3.4, count):
        atoms = Atoms("Cu2", [(0, 0, 0), (0, 0, distance)])
        derivative = 1.1 * np.cos(22 * distance)
        atoms.calc = SinglePointCalculator(
            atoms,
            energy=0.05 * np.sin(22 * distance),
            forces=[(0, 0, derivative), (0, 0, -derivative)],
        )
        frames.append(atoms)
    return frames


def test_finer_basis_is_adopted_and_retained():
    frames = create_oscillating_dimers(50)
    learner = Learner(Settings(**TINY_MODEL, check_data=False), SCHEDULE)
    learner.learn_frames(read_frames(frames[:40]))
    initial_rmse = nnff.evaluate(learner.model, frames[40:]).force_rmse

    learner.grow_model(read_frames(frames))

    assert nnff.evaluate(learner.model, frames[40:]).force_rmse < initial_rmse / 2
    radial_basis = get_radial_basis(learner.model)
    assert radial_basis["mtp.term_count"] > 12
    final = learner.train_final_model(read_frames(frames[:20]))
    tuned = nnff.train(frames[20:], init=final, check_data=False)
    assert get_radial_basis(tuned) == radial_basis
    assert len(tuned.parameters) == len(final.parameters)


def test_size_grows_only_if_user_gave_none():
    frames = read_frames(make_labelled_alloys(2, elements=("Cu",)))
    settings = Settings(cutoff=4.0, epochs=1, valid_fraction=0, check_data=False)
    model = refit_model(frames, settings, capacity=None)

    larger = increase_size(Capacity.from_model(model, settings))

    grown = refit_model(frames, settings, larger)
    assert len(grown.parameters) > len(model.parameters)
    assert Capacity.from_model(grown, settings) == larger
    given = settings.with_values(level=model.record["settings"]["level"])
    assert increase_size(Capacity.from_model(model, given)) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_short_refit_converges_further_than_default_training():
    frames = make_labelled_alloys(2, elements=("Cu",))
    options = TINY_MODEL | {"epochs": 10, "valid_fraction": 0, "check_data": False}

    refitted = refit_model(read_frames(frames), Settings(**options), capacity=None)

    default_rmse = nnff.evaluate(nnff.train(frames, **options), frames).force_rmse
    assert nnff.evaluate(refitted, frames).force_rmse < default_rmse / 2

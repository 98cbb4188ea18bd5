"""Saving and loading a model."""

import errno
import itertools
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from ase.build import bulk
from numpy.testing import assert_array_equal

import nnff
from nnff.serialization.migrations import read_container
from nnff.storage.container import write_container
from tests.samples import make_alloy


@pytest.fixture
def model_path(trained, tmp_path):
    trained.save(tmp_path / "model.h5")
    return tmp_path / "model.h5"


def test_loaded_model_equals_saved_model(trained, model_path):
    loaded = nnff.load(model_path)

    for name in "forces", "forces_std", "energy", "stress":
        before, after = (
            nnff.Calculator(model).get_property(name, make_alloy(0))
            for model in (trained, loaded)
        )
        assert_array_equal(after, before)
    assert loaded.record == trained.record
    assert_array_equal(
        loaded.read_covariance()["noise_variances"],
        trained.covariance["noise_variances"],
    )


def test_new_process_runs_model_without_changing_global_state(trained, model_path):
    script = """
import sys
import numpy as np, torch
from ase.build import bulk

def get_state():
    seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    return torch.get_default_dtype(), torch.get_num_threads(), seeds

before = get_state()
import nnff
print(nnff.Calculator(sys.argv[1]).get_potential_energy(bulk("Cu", a=3.8) * 9))
assert get_state() == before
"""
    output = subprocess.check_output([sys.executable, "-c", script, model_path])

    expected = nnff.Calculator(trained).get_potential_energy(bulk("Cu", a=3.8) * 9)
    assert float(output) == pytest.approx(expected, abs=1e-3)


def test_file_holds_only_plain_arrays(model_path):
    dtype_kinds = set()
    with h5py.File(model_path) as file:
        file.visititems(
            lambda _, item: dtype_kinds.add(getattr(item, "dtype", np.dtype("f")).kind)
        )
        assert (file.attrs["format"], file.attrs["version"]) == (b"nnff-model", 2)
    assert dtype_kinds <= set("fiu")


def test_covariance_of_other_parameters_is_not_used(trained, model_path):
    replace(trained, parameters=trained.parameters + 1, covariance=None).save(
        model_path
    )

    assert nnff.load(model_path).read_covariance() is None


@pytest.mark.parametrize("failing_call", [0, 1], ids=["model", "covariance"])
def test_failed_save_keeps_old_model_and_covariance(
    trained, model_path, monkeypatch, failing_call
):
    call_indices = itertools.count()

    def fail_on_full_disk(_):
        if next(call_indices) == failing_call:
            raise OSError(errno.ENOSPC, "full")

    before = {path: path.read_bytes() for path in model_path.parent.iterdir()}
    monkeypatch.setattr("os.fsync", fail_on_full_disk)

    with pytest.raises(nnff.InputError, match="No space left"):
        replace(trained, parameters=trained.parameters + 1).save(model_path)

    assert {path: path.read_bytes() for path in model_path.parent.iterdir()} == before


def test_models_with_similar_names_keep_their_covariances(trained, tmp_path):
    names = "cu_5.0", "cu_5.5", "cu_5", "cu_5.h5", "cu_5.hdf5", "cu_5.0.h5"
    for offset, name in enumerate(names):
        replace(trained, parameters=trained.parameters + offset).save(tmp_path / name)

    for name in names:
        assert nnff.load(tmp_path / name).read_covariance() is not None


def test_covariance_is_found_through_a_link_to_the_model(model_path):
    model_path.with_name("best.h5").symlink_to(model_path)

    assert nnff.load(model_path.with_name("best.h5")).read_covariance() is not None


@pytest.mark.parametrize("name", ["other.h5", "other.covariance.h5"])
def test_save_replaces_another_type_of_file_only_with_overwrite(
    trained, tmp_path, name
):
    (tmp_path / name).write_text("labels")

    with pytest.raises(nnff.InputError, match=f"{name}: exists"):
        trained.save(tmp_path / "other.h5")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["labels"]

    trained.save(tmp_path / "other.h5", overwrite=True)
    assert nnff.load(tmp_path / "other.h5").read_covariance() is not None


def test_repr_is_one_line(trained):
    assert str(trained) == (
        f"<nnff.Model {trained.kind}: Cu Au, cutoff 4.5 Å, "
        f"{len(trained.parameters):,} weights>"
    )


def test_history_has_an_array_for_each_column(model_path):
    history = nnff.load(model_path).history

    assert_array_equal(history["epoch"], np.arange(5))
    assert history["valid_force_rmse"][-1] < 0.5 * history["valid_force_rmse"][0]


@pytest.mark.parametrize(
    "name", ["angular_momenta", "products", "basis", "basis_means"]
)
def test_inconsistent_arrays_are_refused(model_path, name):
    tree = read_container(model_path, "model")
    descriptor = tree["architecture"]["descriptor"]
    descriptor[name] = descriptor[name][1:] + 1
    write_container(model_path, "model", tree)

    with pytest.raises(nnff.InputError, match="damaged"):
        nnff.load(model_path)

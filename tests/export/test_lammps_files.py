"""The exported files and the unpickled object, without LAMMPS."""

import pickle
import pickletools

import numpy as np
import pytest

import nnff
from nnff.cli.main import main
from nnff.export.lammps import export_lammps, get_script_path
from tests.samples import make_random_model


def test_pickle_is_one_call_on_a_model_without_uncertainty(
    trained, tmp_path, monkeypatch
):
    export_lammps(trained, tmp_path / "model.pkl")
    content = (tmp_path / "model.pkl").read_bytes()
    values = [value for _, value, _ in pickletools.genops(content)]
    names = [value for value in values if isinstance(value, str)]
    assert names == ["nnff.export.lammps_start", "restore"]

    (tmp_path / "embedded.h5").write_bytes(next(v for v in values if type(v) is bytes))
    embedded = nnff.load(tmp_path / "embedded.h5")
    assert np.array_equal(embedded.parameters, trained.parameters)
    assert trained.uncertainty is not None
    assert embedded.uncertainty is None

    thread_counts = []
    monkeypatch.setattr("torch.set_num_threads", thread_counts.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert pickle.loads(content).element_types == trained.elements
    assert thread_counts == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    pickle.loads(content)
    assert thread_counts == [1]


def test_export_replaces_only_an_unedited_script(tmp_path, capsys):
    model, output = tmp_path / "model.h5", tmp_path / "model.pkl"
    command = ["export", str(model), "--to", "lammps", "-o", str(output)]
    script = get_script_path(output)
    make_random_model("mtp", ("Ni", "Cu", "Pd", "Au")).save(model)
    assert main(command) == 0
    make_random_model("mtp").save(model)

    assert main(command) == 0
    assert 'known string "Cu Au"' in script.read_text()

    script.write_text(edited := script.read_text() + "write_data last.data\n")
    assert main(command) == 0
    assert script.read_text() == edited
    assert "kept" in capsys.readouterr().err


@pytest.mark.parametrize("name", ['a"b.pkl', "a\nb.pkl", "a–b.pkl", "model.pt"])
def test_export_rejects_names_that_lammps_would_misread(tmp_path, name):
    with pytest.raises(nnff.InputError, match="Use a name"):
        export_lammps(make_random_model("mtp"), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_pair_style_rejects_compute_forces_when_unbound(tmp_path):
    """The KOKKOS pair style has its own `init_one`, so the model is never bound."""
    export_lammps(make_random_model("mtp"), tmp_path / "model.pkl")
    pair_style = pickle.loads((tmp_path / "model.pkl").read_bytes())
    assert pair_style.rcutfac > 0

    with pytest.raises(nnff.InputError, match="mliap/kk is not supported"):
        pair_style.compute_forces(None)


def test_export_rejects_a_range_beyond_the_cutoff(tmp_path, monkeypatch):
    model = make_random_model("mtp")
    monkeypatch.setattr(type(model.architecture), "interaction_range", 9.0)

    with pytest.raises(nnff.InputError, match="interaction range, 9 Å"):
        export_lammps(model, tmp_path / "model.pkl")

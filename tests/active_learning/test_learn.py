"""`nnff learn`: its labels, its files, and how it stops and resumes."""

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.io import read, write
from numpy.testing import assert_allclose, assert_array_equal

import nnff
from nnff.active_learning import exploration, job
from nnff.active_learning.history import Round, draw_history, has_converged
from nnff.active_learning.structures import find_safety_failures, read_structures
from nnff.cli.main import main
from nnff.data.options import ReadOptions
from nnff.validation.criteria import Failure
from tests.active_learning.references import TINY_MODEL, RecordingEMT
from tests.samples import label_with_emt, make_alloy, make_labelled_alloys

pytestmark = pytest.mark.filterwarnings("ignore:Learning stopped at its limit")

COPPER = bulk("Cu", a=3.6) * 2


def learn(out, calculator, structure=COPPER, **options):
    options = {"temperature": (300, 900), "max_labels": 5} | TINY_MODEL | options
    return nnff.learn(structure, out=out, calculator=calculator, **options)


def read_labels(out):
    return read(out / "labels.xyz", ":")


def test_learning_fits_reference_with_one_call_per_label(tmp_path):
    reference = RecordingEMT()

    with pytest.warns(UserWarning, match="limit of 8 labels"):
        model = learn(tmp_path, reference, max_labels=8, pressure="0:5")

    assert len(reference.structures) == len(read_labels(tmp_path)) == 8
    for label in read_labels(tmp_path):
        assert_allclose(label.get_stress(), EMT().get_stress(label), atol=1e-12)
    test_frame = COPPER.copy()
    test_frame.rattle(0.06)
    test_frame = label_with_emt(test_frame)
    rmse = nnff.evaluate(tmp_path / "model.h5", test_frame).force_rmse
    assert rmse < 0.2 * test_frame.get_forces().std()
    history = np.genfromtxt(tmp_path / "history.csv", delimiter=",", names=True)
    assert history["labels"].tolist() == [2, 5, 8]

    with pytest.raises(nnff.InputError, match="Use --resume"):
        learn(tmp_path, reference)
    with pytest.raises(nnff.InputError, match="started from other structures"):
        learn(tmp_path, reference, make_alloy(0), resume=True)
    resumed = learn(tmp_path, reference, max_labels=8, resume=True)
    assert_array_equal(resumed.parameters, model.parameters)
    assert len(reference.structures) == 8


def test_resume_after_interrupt_repeats_only_unfinished_call(tmp_path):
    first, second = RecordingEMT({3: KeyboardInterrupt()}), RecordingEMT()
    with pytest.raises(KeyboardInterrupt):
        learn(tmp_path, first)
    assert len(read_labels(tmp_path)) == 3
    (tmp_path / "model.h5").unlink()  # the labels alone must suffice

    nnff.learn(COPPER, out=tmp_path, calculator=second, resume=True)

    expected = [atoms.positions for atoms in first.structures[:3] + second.structures]
    assert_array_equal([atoms.positions for atoms in read_labels(tmp_path)], expected)
    assert_array_equal(second.structures[0].positions, first.structures[3].positions)
    assert len(expected) == 5


def test_failed_calls_are_recorded_and_repeated_failures_stop(tmp_path):
    faults = {0: "nan", 2: "unconverged", 3: OSError("first"), 4: OSError("no license")}

    with (
        pytest.warns(UserWarning, match="structure is skipped"),
        pytest.raises(nnff.InputError, match=r"3 times in a row, .*no license"),
    ):
        learn(tmp_path, RecordingEMT(faults))

    assert len(read_labels(tmp_path)) == 1
    failed = read(tmp_path / "failed.xyz", ":")
    assert len(failed) == 4
    assert "did not converge" in failed[1].info["failure"]


def test_reference_receives_moments_charges_and_constraints(tmp_path):
    structure, reference = make_alloy(0, rattle=0.02), RecordingEMT()
    structure.set_initial_magnetic_moments(np.arange(8) - 4.0)
    structure.set_initial_charges(np.linspace(-1, 1, 8))
    structure.set_constraint(FixAtoms([0, 3]))
    structure.info["charge"] = 1

    learn(tmp_path, reference, structure, max_labels=3)

    assert len(reference.structures) == 3
    for atoms in reference.structures:
        for name in "numbers", "initial_magmoms", "initial_charges":
            assert_array_equal(atoms.arrays[name], structure.arrays[name])
        assert_array_equal(atoms.get_masses(), structure.get_masses())
        assert_allclose(atoms.positions[[0, 3]], structure.positions[[0, 3]])
        assert atoms.constraints[0].index.tolist() == [0, 3]
        assert atoms.info["charge"] == 1
    # The forces on fixed atoms are labels like any other.
    assert read_labels(tmp_path)[0].get_forces(apply_constraint=False)[0].all()


def test_batches_are_labelled_outside_without_calculator(tmp_path, capsys):
    write(tmp_path / "cu.xyz", COPPER)
    out = tmp_path / "run"
    command = ["learn", str(tmp_path / "cu.xyz"), "--out", str(out)]
    size = ["--cutoff", "4", "--channels", "3,2,1", "--level", "8"]

    assert main([*command, *size, "--max-labels", "6"]) == 0
    assert main([*command, "--resume"]) == 0  # nothing is labelled yet
    assert capsys.readouterr().out.count("batch-000.xyz") == 2
    outputs = tmp_path / "outputs.xyz"
    write(outputs, list(map(label_with_emt, read(out / "batch-000.xyz", ":"))))
    for _ in range(2):  # outputs that are given again count once
        assert main([*command, "--resume", "--data", str(outputs)]) == 0
    assert len(read_labels(out)) == 2
    batch = out / "batch-001.xyz"
    write(batch, list(map(label_with_emt, read(batch, ":"))))  # in place
    assert main([*command, "--resume"]) == 0

    assert "The model has 6 labels" in capsys.readouterr().out
    assert nnff.load(out / "model.h5").cutoff == 4


def test_two_layers_are_learned_and_continued_on_the_fly(tmp_path):
    options = {"layers": 2, "cutoff": 3.5}
    model = nnff.learn(COPPER, calculator=EMT, out=tmp_path, max_labels=3, **options)
    assert model.architecture.family.layer_count == 2

    calculator = nnff.OnTheFlyCalculator(
        EMT(), tmp_path / "fly", data=tmp_path / "labels.xyz", tolerance=1e-6, **options
    )
    calculator.get_forces(make_labelled_alloys(1, elements=("Cu",))[0])

    assert calculator.reference_calls == 1
    assert calculator.model.architecture.family.layer_count == 2
    assert calculator.model.record["refit"]["added_atom_count"] == 8  # a filter update


def test_initial_data_is_learned_but_not_counted(tmp_path):
    data = make_labelled_alloys(6, elements=("Cu",))

    model = learn(tmp_path, EMT, data=data, max_labels=1)

    assert len(read_labels(tmp_path)) == 1
    assert model.record["refit"]["atom_count"] == 7 * 8


def test_safety_failures_are_labelled_before_learning_stops(tmp_path, monkeypatch):
    hole = bulk("Cu", "bcc", a=2.6)
    results = iter([[Failure("random structures", "collapsed", hole)], []])
    monkeypatch.setattr(job, "find_safety_failures", lambda *_: next(results))
    monkeypatch.setattr(job, "has_converged", lambda history, _: len(history) == 1)

    learn(tmp_path, EMT, max_labels=50)

    *seeds, repair = read_labels(tmp_path)
    assert len(seeds) == 2
    assert len(repair) >= 6  # near the size that the reference is set up for
    assert repair.get_volume() / len(repair) == pytest.approx(hole.get_volume())


def test_dissociation_paths_are_labelled_before_learning_stops(tmp_path, monkeypatch):
    water, stretched = molecule("H2O"), molecule("H2O")
    stretched.set_distance(0, 1, 1.7, fix=0)
    paths = iter([[stretched], []])
    monkeypatch.setattr(exploration, "find_dissociation_paths", lambda *_: next(paths))
    monkeypatch.setattr(job, "has_converged", lambda history, _: len(history) == 1)

    learn(tmp_path, EMT, water, max_labels=50)

    *seeds, repair = read_labels(tmp_path)
    assert len(seeds) == job.SEEDS_PER_MOLECULE
    assert repair.get_distance(0, 1) == pytest.approx(1.7)


def test_safety_checks_run_on_given_structures(monkeypatch):
    monkeypatch.setattr("nnff.active_learning.structures.DEFAULT_TRIAL_COUNT", 0)
    monkeypatch.setattr("nnff.validation.dynamics.STEP_COUNT", 2)
    monkeypatch.setattr("nnff.validation.dynamics.MAX_ENERGY_DRIFT", 0)
    model = nnff.train(
        make_labelled_alloys(4, elements=("Cu",)), epochs=2, **TINY_MODEL
    )

    failures = find_safety_failures(model, [COPPER], seed=0, device="cpu")

    assert "hot dynamics" in [failure.check for failure in failures]


@pytest.mark.parametrize("name", ["labels.xyz", "model.h5", "batch-000.xyz"])
def test_files_of_user_are_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")

    with pytest.raises(nnff.InputError, match=f"holds {name}"):
        learn(tmp_path, EMT, resume=True)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": "hot"}, "--temperature is 'hot'"),
        ({"temperature": "-5:300"}, "--temperature"),
        ({"temperature": 0}, "--temperature"),
        ({"pressure": "0:1:2"}, "--pressure"),
        ({"max_labels": 0}, "--max-labels"),
        ({"optimizer": "adam"}, "--optimizer does not apply"),
    ],
)
def test_invalid_options_are_refused_before_writing(tmp_path, options, message):
    with pytest.raises(nnff.InputError, match=message):
        learn(tmp_path / "run", EMT, **options)

    assert not (tmp_path / "run").exists()


def test_only_small_crystal_cells_are_repeated():
    boxed = molecule("H2O", vacuum=5, pbc=True)
    charged = bulk("Cu", cubic=True)
    charged.info["charge"] = 1

    structures = read_structures([bulk("Cu"), COPPER, boxed, charged], ReadOptions())

    assert [len(atoms) for atoms in structures] == [36, 8, 3, 4]


def create_history(rmse_by_label_count, training_rmse=0.001, stopped_walkers=0):
    return [
        Round(count, 0.0, rmse, 1.0, training_rmse, stopped_walkers, 100)
        for count, rmse in rmse_by_label_count.items()
    ]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (create_history({5: 0.004}), False),
        (create_history({5: 0.005, 8: 0.004}), True),
        (create_history({5: 0.005, 8: 0.004}, stopped_walkers=1), False),
        (create_history({30: 0.1, 36: 0.09, 60: 0.06, 72: 0.05}, 0.03), False),
        (create_history({30: 0.1, 36: 0.09, 60: 0.1, 72: 0.09}, 0.06), True),
        (create_history({30: 0.1, 36: 0.09, 60: 0.1, 72: 0.09}, 0.03), False),
        (create_history({30: 0.1, 36: 0.09}, training_rmse=0.08), True),
    ],
)
def test_convergence_needs_accurate_or_stagnant_fresh_errors(history, expected):
    assert has_converged(history) == expected


def test_tolerance_grows_with_labels_for_each_structure():
    history = create_history({180: 0.03, 220: 0.028})

    assert has_converged(history, structure_count=1)
    assert not has_converged(history, structure_count=2)


def test_learning_curve_is_drawn(tmp_path):
    draw_history(create_history({2: None, 5: 0.1}), tmp_path)

    assert (tmp_path / "learning-curve.png").read_bytes().startswith(b"\x89PNG")

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.testing import assert_allclose

import nnff
from nnff.evaluation.evaluate import compute_rank_correlation
from nnff.evaluation.plots import draw_learning_curve
from tests.samples import label_with_emt, make_alloy, make_labelled_alloys


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def test_evaluate_matches_errors_computed_with_ase(trained, tmp_path):
    frames = [
        label_with_emt(make_alloy(seed, repeat=(2, 2, 1 + seed % 3)))
        for seed in range(6)
    ]
    for index, atoms in enumerate(frames):
        atoms.info["config_type"] = "odd" if index % 2 else "even"
    calculator = nnff.Calculator(trained)

    def compute_errors(name):
        return [
            atoms.calc.results[name] - calculator.get_property(name, atoms)
            for atoms in frames
        ]

    result = nnff.evaluate(trained, frames, plot=tmp_path / "parity.png")

    energies = np.divide(compute_errors("energy"), [len(atoms) for atoms in frames])
    forces_by_frame = compute_errors("forces")
    forces = np.concatenate(forces_by_frame)
    is_gold = np.concatenate([atoms.numbers for atoms in frames]) == 79
    odd = result.by_config_type["odd"]
    actual, expected = zip(
        (result.frames, 6),
        (result.energy_rmse, compute_rms(energies)),
        (result.energy_mae, abs(energies).mean()),
        (result.force_rmse, compute_rms(forces)),
        (result.force_mae, abs(forces).mean()),
        (result.stress_rmse, compute_rms(compute_errors("stress"))),
        (result.by_element["Au"].force_rmse, compute_rms(forces[is_gold])),
        (odd.energy_rmse, compute_rms(energies[1::2])),
        (odd.force_rmse, compute_rms(np.concatenate(forces_by_frame[1::2]))),
        strict=True,
    )
    assert_allclose(actual, expected, rtol=2e-3)  # both are computed in float32
    assert imread(tmp_path / "parity.png").std() > 0.02


def test_evaluate_gives_none_for_missing_label(trained):
    cluster = make_alloy(0)
    cluster.pbc = False

    result = nnff.evaluate(trained, [label_with_emt(cluster)])

    assert result.stress_rmse is None and result.force_rmse > 0


def test_evaluate_lists_mislabelled_frames_first(trained):
    frames = list(make_labelled_alloys(8))
    frames[2] = label_with_emt(frames[2], energy=frames[2].get_potential_energy() + 80)
    frames[5] = label_with_emt(frames[5], forces=4 * frames[5].get_forces())

    first, second, *_ = nnff.evaluate(trained, frames).worst_frames

    assert (first.index, second.index) == (2, 5)
    assert first.energy_error == pytest.approx(-10, abs=0.1)


def test_rank_correlation_averages_tied_ranks():
    errors = np.array([1.0, 2.0, 3.0, 4.0, np.nan])
    std = np.array([1.0, 1.0, 2.0, 2.0, 0.0])

    assert compute_rank_correlation(errors, std) == pytest.approx(2 / 5**0.5)
    assert compute_rank_correlation(errors, np.ones(5)) is None


def test_learning_curve_accepts_zero_errors_and_no_validation(tmp_path):
    history = [
        {"seconds": seconds, "train_energy_rmse": 0.1 / seconds**4}
        | {"train_force_rmse": 0.0, "train_stress_rmse": None}
        | dict.fromkeys(["valid_energy_rmse", "valid_force_rmse"])
        for seconds in (1, 2)
    ]

    draw_learning_curve(history, tmp_path / "curve.png")

    assert imread(tmp_path / "curve.png").std() > 0.02


def test_parity_plot_shows_labels_whole_and_legend_outside_axes(
    trained, tmp_path, monkeypatch
):
    figures, save_figure = [], Figure.savefig

    def record_figure(figure, *arguments, **options):
        figures.append(figure)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    frames = [  # long tick labels
        label_with_emt(atoms, energy=atoms.get_potential_energy() - 987654.321)
        for atoms in make_labelled_alloys(3)
    ]

    nnff.evaluate(trained, frames, plot=tmp_path / "parity.png")

    (figure,) = figures
    figure.draw_without_rendering()
    for axes in figure.axes:
        assert not axes.get_legend().get_window_extent().overlaps(axes.bbox)
        for label in axes.xaxis.label, axes.yaxis.label:
            corners = label.get_window_extent().corners()
            assert figure.bbox.count_contains(corners) == 4

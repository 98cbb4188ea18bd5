import numpy as np
from numpy.testing import assert_allclose

from nnff.data.composition import fit_reference_energies


def test_reference_fit_ignores_outliers_and_missing_energies():
    rng = np.random.default_rng(0)
    compositions = rng.dirichlet(np.ones(3), size=60)
    expected = np.array([-1000.0, -5.0, -432.0])
    energies = compositions @ expected + rng.normal(0, 0.01, 60)
    energies[:6] += 5000
    energies[6] = np.nan

    actual, residuals = fit_reference_energies(compositions, energies)

    assert_allclose(actual, expected, atol=0.02)  # a few standard errors
    assert len(residuals) == 59


def test_reference_fit_has_minimum_norm_for_one_stoichiometry():
    water = np.array([2 / 3, 1 / 3])

    actual, _ = fit_reference_energies(np.tile(water, (4, 1)), np.full(4, -5.0))

    assert_allclose(actual, -5.0 * water / (water @ water))

from itertools import combinations

import numpy as np

import nnff
from tests.samples import (
    SMALL_SETTINGS,
    label_with_emt,
    make_alloy,
    make_labelled_alloys,
)

METALS = "Cu", "Ni", "Pd"


def test_hot_elements_and_cold_binaries_generalize_to_hot_ternary():
    hot = [
        frame
        for metal in METALS
        for frame in make_labelled_alloys(25, elements=(metal,))
    ]
    cold = [
        label_with_emt(make_alloy(seed, pair, rattle=0.005))
        for pair in combinations(METALS, 2)
        for seed in range(10)
    ]
    ternary = make_labelled_alloys(10, first=1000, elements=METALS)

    model = nnff.train(hot + cold, epochs=6, **SMALL_SETTINGS["mtp"])

    force_std = np.std([frame.get_forces() for frame in ternary])
    assert nnff.evaluate(model, ternary).force_rmse < 0.1 * force_std

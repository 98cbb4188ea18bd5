"""The Monte Carlo moves of exploration, against closed forms."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.idealgas import IdealGas

from nnff.active_learning import exploration


def test_volume_moves_give_volume_of_ideal_gas(monkeypatch):
    monkeypatch.setattr(exploration, "LOG_VOLUME_STEP", 2.0)
    atom_count, temperature, rng = 40, 300, np.random.default_rng(0)
    structure = Atoms(f"Ar{atom_count}", cell=[10, 10, 10], pbc=True)
    expected = 900  # Å³; <V> = (N + 1) kT / P
    pressure = (atom_count + 1) * units.kB * temperature / expected / units.GPa
    atoms = structure.copy()
    atoms.calc = IdealGas()

    volumes = []
    for _ in range(500):
        exploration.try_volume_move(atoms, structure, temperature, pressure, rng)
        volumes.append(atoms.get_volume())

    # The volume fluctuates by 16%, and decorrelates within about 5 moves, so its mean
    # has a standard error of 1.6%.
    assert np.mean(volumes) == pytest.approx(expected, rel=0.05)
    assert np.std(volumes) > 0.05 * expected

"""Teach a potential hot copper: simulate, select, label, fine-tune, and repeat.

ASE's EMT stands in for DFT. The commands that do the same steps are:

    nnff select run/model.h5 trajectory.xyz -n 4 -o picked.xyz
    nnff train labelled.xyz --init run/model.h5 --out run2

`nnff learn` runs such a loop by itself.
"""

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin

import nnff

KELVIN = 1500
rng = np.random.default_rng(0)


def simulate(calculator: object, kelvin: float, frames: int) -> list[Atoms]:
    atoms = bulk("Cu", a=3.65, cubic=True) * 2
    atoms.calc = calculator
    dynamics = Langevin(
        atoms, 4 * units.fs, temperature_K=kelvin, friction=0.1, fixcm=False, rng=rng
    )
    dynamics.run(50)
    trajectory = []
    for _ in range(frames):
        dynamics.run(10)
        trajectory.append(atoms.copy())
    return trajectory


def label(atoms: Atoms) -> Atoms:
    atoms.calc = EMT()
    labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


test = [label(atoms) for atoms in simulate(EMT(), KELVIN, 8)]
model = nnff.train([label(atoms) for atoms in simulate(EMT(), 500, 8)], epochs=12)
print(f"Start: {1000 * nnff.evaluate(model, test).force_rmse:.1f} meV/Å")

for cycle in 1, 2, 3:
    candidates = simulate(nnff.Calculator(model), KELVIN, 40)
    picked = [candidates[index] for index in nnff.select(model, candidates, 4)]
    model = nnff.train([label(atoms) for atoms in picked], init=model, epochs=12)
    print(f"Cycle {cycle}: {1000 * nnff.evaluate(model, test).force_rmse:.1f} meV/Å")

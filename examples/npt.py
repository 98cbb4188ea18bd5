"""Run dynamics at constant temperature and pressure, and print the mean volume."""

import argparse

import ase.io
import numpy as np
from ase import units
from ase.md.nose_hoover_chain import IsotropicMTKNPT

import nnff

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("structure", help="a periodic cell of some dozens of atoms or more")
parser.add_argument("--temperature", type=float, default=300, help="K")
parser.add_argument("--pressure", type=float, default=0, help="GPa")
parser.add_argument("--timestep", type=float, default=1, help="fs")
parser.add_argument("--steps", type=int, default=5000)
arguments = parser.parse_args()

atoms = ase.io.read(arguments.structure)
atoms.calc = nnff.Calculator(arguments.model)
momentum_std = np.sqrt(atoms.get_masses() * units.kB * arguments.temperature)
momenta = np.random.default_rng(0).normal(size=(len(atoms), 3)) * momentum_std[:, None]
atoms.set_momenta(momenta - momenta.mean(axis=0))

timestep = arguments.timestep * units.fs
dynamics = IsotropicMTKNPT(
    atoms,
    timestep,
    temperature_K=arguments.temperature,
    pressure_au=arguments.pressure * units.GPa,
    tdamp=20 * timestep,
    pdamp=200 * timestep,
)
dynamics.run(arguments.steps // 2)  # to equilibrate
samples = [
    (atoms.get_temperature(), atoms.get_volume() / len(atoms))
    for _ in dynamics.irun(arguments.steps // 2)
]
temperature, volume = np.mean(samples, axis=0)
print(f"Temperature: {temperature:.0f} K")
print(f"Volume: {volume:.3f} Å³/atom")

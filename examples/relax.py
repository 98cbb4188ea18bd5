"""Relax the atoms, and the cell if it is periodic; write the result to relaxed.xyz."""

import argparse

import ase.io
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS

import nnff

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("structure")
arguments = parser.parse_args()

atoms = ase.io.read(arguments.structure)
atoms.calc = nnff.Calculator(arguments.model)
target = FrechetCellFilter(atoms) if atoms.pbc.all() else atoms
if not LBFGS(target, logfile=None).run(fmax=1e-3, steps=1000):
    raise SystemExit("The forces are still above 1 meV/Å after 1,000 steps.")

ase.io.write("relaxed.xyz", atoms)
print(f"Energy: {atoms.get_potential_energy() / len(atoms):.4f} eV/atom")
if atoms.pbc.all():
    print(f"Volume: {atoms.get_volume() / len(atoms):.3f} Å³/atom")

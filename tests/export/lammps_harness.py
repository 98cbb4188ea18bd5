"""Write LAMMPS inputs, run the real program, and compare its output with ASE."""

import os
import subprocess
from functools import cache
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.lammps import Prism
from numpy.testing import assert_allclose

import nnff
from nnff.export.lammps import export_lammps
from tests.samples import SMALL_SETTINGS, make_alloy, make_labelled_alloys

MPI_OPTIONS = (
    "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 "
    "--mca btl self,sm --mca mpi_yield_when_idle 1"
)
PAIR_COMMANDS = "pair_style mliap unified model.pkl 0\npair_coeff * * Cu Au\n"
VOIGT_ORDER = [0, 1, 2, 5, 4, 3]  # of LAMMPS's xx yy zz xy xz yz
# Time steps run in float32. LAMMPS's bar differs from ASE's by 8e-8.
TOLERANCES = {
    "float32": {"rtol": 1e-4, "atol": 1e-4},
    "float64": {"rtol": 1e-6, "atol": 1e-7},
}


def get_lammps_program(name="lmp"):
    if "NNFF_LAMMPS" not in os.environ:
        pytest.skip("NNFF_LAMMPS does not name the lmp program")
    return Path(os.environ["NNFF_LAMMPS"]).absolute().with_name(name)


def run_program(directory, command, rank_count=1):
    """Return the completed process, with both output streams in `stdout`."""
    mpirun = get_lammps_program("mpirun")
    if rank_count > 1:
        command = [mpirun, *MPI_OPTIONS.split(), "-np", str(rank_count), *command]
    return subprocess.run(
        command,
        cwd=directory,
        env=os.environ | {"PATH": f"{mpirun.parent}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


@cache
def train_alloy_model(family_name="mtp"):
    return nnff.train(make_labelled_alloys(40), epochs=4, **SMALL_SETTINGS[family_name])


def make_lammps_alloy(seed=0, repeat=(4, 3, 2), **options):
    """Return a triclinic alloy in the orientation that LAMMPS uses."""
    atoms = make_alloy(seed, repeat=repeat, **options)
    atoms.set_cell(Prism(atoms.cell.array).cell, scale_atoms=True)
    return atoms


def write_inputs(directory, atoms, model=None, boundary="p p p"):
    """Write structure.data and model.pkl. Return the commands that read the data."""
    export_lammps(model or train_alloy_model(), directory / "model.pkl")
    write_data(directory, atoms, specorder=["Cu", "Au"], masses=True)
    return (
        f"units metal\natom_modify map yes\nboundary {boundary}\n"
        "read_data structure.data\nneighbor 0.5 bin\n"
    )


def write_data(directory, atoms, **options):
    ase.io.write(directory / "structure.data", atoms, "lammps-data", **options)


def record_last_step(command, step_count=1, elements="Cu Au", extra_columns=""):
    """Wrap `command` so that `read_last_step` can read the results of its last step."""
    return f"""
compute site_energy all pe/atom
compute site_virial all stress/atom NULL pair
compute virial all pressure NULL virial
thermo_style custom step pe c_virial[*]
dump record all custom {step_count} atoms.dump id element x y z &
    c_site_energy c_site_virial[*] fx fy fz {extra_columns}
dump_modify record sort id element {elements} format float %.15g
{command}
print "$(pe) {" ".join(f"$(c_virial[{k}])" for k in range(1, 7))}" file totals.txt
"""


def read_last_step(directory):
    """Return the atoms, with LAMMPS's results in `info` under ASE's names and units."""
    atoms = ase.io.read(directory / "atoms.dump", format="lammps-dump-text")
    site_virials = [atoms.arrays[f"c_site_virial[{k + 1}]"] for k in VOIGT_ORDER]
    totals = np.loadtxt(directory / "totals.txt")
    atoms.info = {
        "energy": totals[0],
        "energies": atoms.arrays["c_site_energy"].ravel(),
        "forces": atoms.get_forces(),
        "stress": -totals[1:][VOIGT_ORDER] * units.bar,
        "stresses": np.column_stack(site_virials) * units.bar / atoms.get_volume(),
    }
    return atoms


def create_calculator(model=None):
    return nnff.Calculator(model or train_alloy_model(), "cpu", precision="float64")


def assert_matches_ase(directory, calculator=None, precision="float64"):
    """Compare the last step with ASE on the same structure, and return that."""
    atoms, calculator = read_last_step(directory), calculator or create_calculator()
    assert np.abs(atoms.info["stress"]).max() > 0  # zeros would pass trivially
    for name, actual in atoms.info.items():
        scale = atoms.get_volume() if name.startswith("stress") else 1  # to eV
        expected = calculator.get_property(name, atoms)
        assert_allclose(
            actual * scale, expected * scale, **TOLERANCES[precision], err_msg=name
        )
    return atoms

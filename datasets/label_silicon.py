"""Label the bundled silicon sample with GPAW.

    apt-get install gpaw gpaw-data
    /usr/bin/python3 datasets/label_silicon.py nnff/data/silicon.xyz

The cells are strained, rattled and defected diamond silicon. Labels are PBE, from
plane waves up to 250 eV with 0.1 eV of Fermi smearing. The energy written is the
free energy, which is the one that the forces derive from. A stopped run resumes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from gpaw import GPAW, PW, FermiDirac

LATTICE_CONSTANT = 5.47  # Å, close to the PBE minimum
MIN_PAIR_DISTANCE = 1.9  # Å; a cell with a shorter distance is resampled


def distort_structure(
    ideal: Atoms,
    config_type: str,
    max_strain: float,
    max_displacement_std: float,
    rng: np.random.Generator,
) -> Atoms:
    while True:
        atoms = ideal.copy()
        strain = rng.uniform(-max_strain, max_strain, (3, 3))
        deformation = np.eye(3) + (strain + strain.T) / 2
        atoms.set_cell(atoms.cell @ deformation, scale_atoms=True)
        atoms.positions += rng.normal(
            0, max_displacement_std * rng.uniform(0.2, 1), (len(atoms), 3)
        )
        distances = atoms.get_all_distances(mic=True)
        if distances[np.triu_indices(len(atoms), 1)].min() > MIN_PAIR_DISTANCE:
            atoms.info["config_type"] = config_type
            return atoms


def generate_structures() -> Iterator[Atoms]:
    rng = np.random.default_rng(0)
    primitive = bulk("Si", a=LATTICE_CONSTANT)
    cubic = bulk("Si", a=LATTICE_CONSTANT, cubic=True)
    interstitial = cubic + Atoms("Si", [[LATTICE_CONSTANT / 2] * 3])
    for _ in range(15):
        for _ in range(4):
            yield distort_structure(primitive, "strained", 0.08, 0.08, rng)
        for _ in range(4):
            yield distort_structure(cubic, "rattled", 0.04, 0.22, rng)
        yield distort_structure(cubic[1:], "vacancy", 0.03, 0.15, rng)
        yield distort_structure(interstitial, "interstitial", 0.03, 0.12, rng)


def label_structure(atoms: Atoms) -> Atoms:
    # Both meshes have about the same spacing, 0.3 / Å.
    k_point_count = 6 if len(atoms) == 2 else 4
    atoms.calc = GPAW(
        mode=PW(250),
        xc="PBE",
        kpts=(k_point_count,) * 3,
        occupations=FermiDirac(0.1),
        symmetry={"point_group": False},
        txt=None,
    )
    atoms.calc = SinglePointCalculator(
        atoms,
        energy=atoms.get_potential_energy(force_consistent=True),
        forces=atoms.get_forces(),
        stress=atoms.get_stress(),
    )
    return atoms


def main() -> None:
    parser = argparse.ArgumentParser(description="Label the bundled silicon sample.")
    parser.add_argument("out", type=Path)
    output_path = parser.parse_args().out
    labelled_count = len(ase.io.read(output_path, ":")) if output_path.exists() else 0
    for atoms in list(generate_structures())[labelled_count:]:
        ase.io.write(output_path, label_structure(atoms), append=True)


if __name__ == "__main__":
    main()

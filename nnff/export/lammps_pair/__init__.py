"""The code that runs inside LAMMPS, under `pair_style mliap unified`.

style.py              the object that ML-IAP calls
force_driver.py       one force evaluation, with its outputs and warnings
precision.py          the choice between float32 and float64
checks.py             the setups that are rejected because they give wrong results
block_evaluation.py   energies, forces and virials of a rank's atoms, block by block
message_evaluation.py the same for a model with a second layer
ghost_exchange.py     rows that pass between ghost atoms and their owners
kernels.py            the compiled loops over LAMMPS's neighbor list
c_library.py          one LAMMPS instance, through its C library interface
cpp_binding.py        everything that depends on LAMMPS's C++ classes
"""

from nnff.export.lammps_pair.style import PairStyle

__all__ = ["PairStyle"]

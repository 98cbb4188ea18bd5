"""Export a model to a `torch.export` program or to LAMMPS.

At export time:
    torch_program.py writes the program
    lammps.py        writes the pickle, and the input script from the template lammps.in

Inside LAMMPS, where exported files name the first two modules, which cannot move:
    lammps_start.py  loads the pickle
    lammps_types.py  maps the atom types of a data file to elements, for the script
    lammps_pair/     computes the forces at each step
"""

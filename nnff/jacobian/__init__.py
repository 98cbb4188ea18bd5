"""Derivatives of energies, forces and stresses with respect to the parameters.

`rows` is the interface. `autograd` serves any model family, and `analytic` serves the
moment families in time that is linear in the atom count.
"""

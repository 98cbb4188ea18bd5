"""Splines, spherical harmonics and the invariant polynomials of moment tensors."""

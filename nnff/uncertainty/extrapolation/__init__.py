"""Fitting the guard of `nnff.models.guard`, and reporting extrapolation."""

"""The pipeline of `mtp` and `dp`: radial functions, moments, invariants, network."""

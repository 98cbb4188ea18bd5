"""Atomic file writes, and the versioned HDF5 container of all stored files."""

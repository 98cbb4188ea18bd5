"""The CPU kernels, compiled by Numba.

Each releases the interpreter lock and uses one core; callers run chunks in parallel.
"""

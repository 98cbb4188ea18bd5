"""The GPU kernels, compiled by Triton."""

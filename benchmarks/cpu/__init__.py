"""The CPU kernels and their sweeps."""

"""Checks, times and peak memory on whatever JAX finds. On a CPU they run at a small size."""

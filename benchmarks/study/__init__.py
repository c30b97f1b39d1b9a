"""Quality against batch size, at equal epochs. Run it with `python -m benchmarks.study`."""

"""Measurements of gradtx beside its peers. Run each with `python -m benchmarks.<name>`."""

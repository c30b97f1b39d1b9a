"""The runs behind "Why large batches are hard". Run them with `python -m benchmarks.guide`."""

"""Runnable examples. Start each with `python -m examples.<name>`."""

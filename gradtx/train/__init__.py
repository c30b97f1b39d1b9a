"""The data-parallel training step."""

"""Gradients across devices, state sharding, the training step and checkpoints."""

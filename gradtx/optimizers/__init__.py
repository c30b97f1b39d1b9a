"""Ready-made optimizers: short chains, and nothing else."""

"""Parameter trees: paths, choices of leaves, axes, shards and norms."""

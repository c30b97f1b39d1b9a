"""One family a file, with the transform beside its ready-made optimizer."""

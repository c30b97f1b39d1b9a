"""One algorithm a file, each written for a single array."""

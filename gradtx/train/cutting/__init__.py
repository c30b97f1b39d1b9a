"""Whether a loss keeps its value when its batch is cut into parts."""

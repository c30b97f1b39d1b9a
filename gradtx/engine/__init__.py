"""Rules, their declared state, and how a chain runs them."""

"""Each public feature through the call that users make, beside Optax or hand-written code."""

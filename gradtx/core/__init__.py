"""The protocol, per-leaf rules, and the code that lifts rules to trees."""

"""Functions from a step, counted from 0, to a value.

Every argument may be traced, so the formulas choose with `jnp.where` and not with `if`.
"""

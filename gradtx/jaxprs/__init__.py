"""Reading and rerunning traced programs. Only this folder uses `jax.extend` and `jax.interpreters`.

`graph.py` turns a jaxpr into a graph, and `interpreter.py` runs the part of a graph that is needed.
The other modules are analyses and rewrites on top of those two.
"""

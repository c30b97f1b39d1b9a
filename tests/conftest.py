import os

import jax
import pytest

# The suite's time goes into compiling thousands of small programs.
QUICKER = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    # Newer versions lack this code generator, so the run on the newest JAX checks the default one.
    QUICKER.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *QUICKER])

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Thousands of them in one process exhaust the kernel's limit on memory mappings.
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compiles():
    """For modules that compile hundreds of programs to check their logic, and not XLA's."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

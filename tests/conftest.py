import jax
import pytest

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

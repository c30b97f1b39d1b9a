import os

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--default-xla-flags", action="store_true", help="compile as users do")


def pytest_configure(config):
    # The suite's time goes into compiling thousands of small programs.
    quicker = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        quicker.append("--xla_cpu_use_fusion_emitters=false")
    if not config.getoption("--default-xla-flags"):
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *quicker])


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Thousands of them in one process exhaust the kernel's limit on memory mappings.
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compiles(request):
    """For modules that compile hundreds of programs to check their logic, and not XLA's."""
    is_quick = not request.config.getoption("--default-xla-flags")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

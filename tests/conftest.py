import os

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--default-xla-flags", action="store_true", help="compile as users do")


def configure(name, value):
    """Set one of JAX's options, also for the processes that tests start."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_configure(config):
    # The suite's time goes into compiling thousands of small programs, many of them more than once.
    if config.getoption("--default-xla-flags"):
        return
    quicker = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        quicker.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *quicker])
    configure("jax_disable_most_optimizations", True)
    configure("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
    configure("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_itemcollected(item):
    # That file cannot mark itself, since `make accelerator` imports it without pytest.
    if item.path.name == "test_any_device.py":
        item.add_marker("compiler")


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Thousands of them in one process exhaust the kernel's limit on memory mappings.
    yield
    jax.clear_caches()


@pytest.fixture
def optimised():
    """XLA's optimised code, for a test that runs a long loop or needs its exact roundings."""
    is_quick = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture
def accelerator_branches(monkeypatch):
    """Run the code that gradtx has for GPUs and TPUs, in place of that for CPUs."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
    jax.clear_caches()
    yield
    jax.clear_caches()

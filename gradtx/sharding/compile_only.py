"""Devices to compile for, not to run on. This is the only use of `jax.experimental.topologies`."""

import importlib.util
from typing import Any, Literal

import jax
from jax.experimental import topologies

from gradtx.base import checks

# An H100 SXM, as XLA's xla/backends/gpu/target_config/specs/h100_sxm.txtpb describes it.
_H100 = """
gpu_device_info {
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@checks.checked
def compile_only_devices(kind: Literal["h100"], count: checks.Count) -> list[Any]:
    """Devices for a mesh that `dp.plan` and `dp.lower` can compile for, with no GPU present.

    It needs JAX's CUDA plug-in: `pip install "jax[cuda13]"`. On a machine with no GPU, also set
    `JAX_PLATFORMS=cpu`. Nothing can run on these devices.

    Args:
        kind: "h100" is an H100 SXM with 80 GB.
        count: How many: up to 8, or whole hosts of 8.

    Examples:
        >>> len(gradtx.compile_only_devices("h100", 64))  # doctest: +SKIP
        64
    """
    checks.require(count <= 8 or count % 8 == 0, f"count={count} is not whole hosts of 8 devices.")
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise ModuleNotFoundError(
            "compile_only_devices needs JAX's CUDA plug-in. "
            f'Run: pip install "jax[cuda13]=={jax.__version__}"'
        )
    hosts = f"1x{max(count // 8, 1)}x{min(count, 8)}"
    return topologies.get_topology_desc(kind, "cuda", target_config=_H100, topology=hosts).devices

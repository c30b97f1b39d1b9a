"""H100s to compile for, on a machine that has the CUDA plug-in and no GPU."""

from typing import Any

from jax.experimental import topologies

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


def h100s(count: int) -> list[Any]:
    """`count` devices, eight to a host."""
    hosts = f"1x{max(count // 8, 1)}x{min(count, 8)}"
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=hosts).devices

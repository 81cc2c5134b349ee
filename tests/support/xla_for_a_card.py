"""Has XLA compile both passes of the rule for a GPU that is not there. Run as a program.

Its arguments are JAX's CUDA plugin, the card's name, its compute capability, and a folder for
the PTX.
"""

import sys

import jax
from jax._src import xla_bridge
from jax._src.lib import xla_client
from jax.experimental import topologies

import q7x2_jax
from pallas_kernels.runtime.compat import abstract_gpu

CARD = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 148
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 fpus_per_core: 128 registers_per_core_limit: 65536
  registers_per_block_limit: 65536 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
  block_dim_limit_z: 65535 memory_bandwidth: 8000000000000 l2_cache_size: 132644864
  clock_rate_ghz: 1.9 device_memory_size: 190000000000
  cuda_compute_capability {{ major: {} minor: {} feature_extension: ACCELERATED_FEATURES }}
}}
platform_name: "CUDA" device_description_str: "{}"
"""


def both_passes(k, g):
    def total(k, g):
        beta = g if g.ndim == 3 else g[..., 0]
        return q7x2_jax.chunk_gated_delta_rule(k, k, k, g=g, beta=beta)[0].sum()

    return jax.value_and_grad(total, (0, 1))(k, g)


def absent_gpu(plugin, name, capability):
    """The sharding of an array on it. A process can ask only once."""
    xla_bridge.register_plugin("cuda", library_path=plugin)
    xla_client.initialize_pjrt_plugin("cuda")
    card = CARD.format(*divmod(int(capability), 10), name)
    (gpu,) = topologies.get_topology_desc("", "cuda", target_config=card, topology="1x1x1").devices
    return jax.sharding.SingleDeviceSharding(gpu)


def main(plugin, name, capability, folder):
    there = absent_gpu(plugin, name, capability)
    k = jax.ShapeDtypeStruct((1, 8192, 2, 128), "bfloat16", sharding=there)
    for shape in (k.shape[:3], k.shape):
        g = jax.ShapeDtypeStruct(shape, "float32", sharding=there)
        with abstract_gpu(name):
            lowered = jax.jit(both_passes).lower(k, g)
        lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})


if __name__ == "__main__":
    main(*sys.argv[1:])

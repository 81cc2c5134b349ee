"""The program that prints a Mosaic kernel's PTX, which JAX's CUDA plugin gives in no other way.

It is run by its path, so as not to import torch. It reads a lowered kernel, or the pickled
arguments of `mosaic_module`.
"""

import ctypes
import json
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor


def main(plugin_path: str, device: int, is_old_jax: bool) -> None:
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    started = ThreadPoolExecutor().submit(  # CUDA starts while the kernel is being lowered.
        lambda: cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    plugin = ctypes.CDLL(plugin_path)
    if is_old_jax:
        register_target(plugin_path)
    if isinstance(given := pickle.load(sys.stdin.buffer), bytes):
        from pallas_kernels.runtime.standalone import mosaic_module

        given = mosaic_module(*pickle.loads(given))
    module, *launch = given
    print("launch", json.dumps(launch), flush=True)
    # Without its runtime library, which importing Mosaic names, it does not load the kernel.
    for key in list(os.environ):
        if key.startswith(("MOSAIC_GPU_DUMP", "MOSAIC_GPU_RUNTIME", "MOSAIC_GPU_NVSHMEM")):
            del os.environ[key]
    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    if status := started.result():
        sys.exit(f"CUDA failed to start, with error {status}")
    cuda.cuCtxSetCurrent(context)
    plugin.MosaicGpuCompile(module, len(module))


def register_target(plugin_path: str) -> None:
    """Before JAX 0.11.1, Mosaic needs XLA to register LLVM's GPU target, by compiling anything."""
    import jax
    from jax._src import xla_bridge
    from jax._src.lib import xla_client
    from jax.experimental import topologies

    xla_bridge.discover_pjrt_plugins = lambda: None
    xla_bridge.register_plugin("cuda", library_path=plugin_path)
    xla_client.initialize_pjrt_plugin("cuda")
    card = 'gpu_device_info { cuda_compute_capability { major: 9 } } platform_name: "CUDA"'
    (gpu,) = topologies.get_topology_desc("", "cuda", target_config=card, topology="1x1x1").devices
    x = jax.ShapeDtypeStruct((), "int32", sharding=jax.sharding.SingleDeviceSharding(gpu))
    jax.jit(lambda x: x).lower(x).compile()


if __name__ == "__main__":
    _, plugin_path, device, is_old_jax, *sys.path[:] = sys.argv
    main(plugin_path, int(device), is_old_jax == "True")

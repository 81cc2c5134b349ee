"""Imports point one way, and the private interfaces of other libraries are where we expect them."""

import ast
import graphlib
import inspect
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from jaxtyping import Array, Float

from tests.support import stubs

ROOT = Path(__file__).parents[1]

# By the file that uses it, each interface that its library does not promise to keep.
PRIVATE = {
    "pallas_kernels/runtime/lowering/memory.py": [
        "jax._src.effects:control_flow_allowed_effects.add_type"
    ],
    "pallas_kernels/mosaic/ and runtime/mosaic.py": [
        "jax.experimental.mosaic.gpu.core:_run_serde_pass",
        "jax.experimental.mosaic.gpu.fragmented_array:mgpu_lib",
        "jax.experimental.mosaic.gpu:FragmentedArray.splat",
        "jax.experimental.mosaic.gpu:utils.memref_ptr",
        "jax.experimental.mosaic.gpu:utils.dtype_to_ir_type",
        "jax.experimental.mosaic.gpu:warpgroup_barrier",
        "jax.experimental.pallas.mosaic_gpu:inline_mgpu",
        "jaxlib.mlir.dialects.llvm:inline_asm",
    ],
    "q7x2_jax/_core/jax_internals.py": [
        "jax._src.config:_check_vma",
        "jax._src.dispatch:apply_primitive",
        "jax._src.sharding_impls:ShardingContext",
        "jax._src.sharding_impls:SPMDAxisContext",
        "jax._src.sharding_impls:parse_flatten_op_sharding",
        "jax._src.xla_bridge:backends_are_initialized",
    ],
    "q7x2_jax/_core/cost/attention.py": [
        "jax._src.nn.functions:_dot_product_attention_xla",
        "jax._src.nn.functions:cudnn_dot_product_attention",
    ],
    "q7x2_jax/_core/reading.py": ["json:detect_encoding"],
    "torch_bridge/_core/torch_internals.py": [
        "torch:_assert_async",
        "torch:_C._are_functorch_transforms_active",
        "torch:_C._autograd._top_saved_tensors_default_hooks",
        "torch:_C._current_graph_task_id",
        "torch:_C._is_any_autocast_enabled",
        "torch:_C._len_torch_dispatch_stack",
        "torch._guards:TracingContext.try_get",
        "torch._inductor.config:unsafe_marked_cacheable_functions",
        "torch._library.effects:EffectType",
        "torch.library:Library._destroy",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.nn.modules.module:_global_forward_pre_hooks",
        "torch.library:Library._register_effectful_op",
        "torch.utils._python_dispatch:_disable_current_modes",
    ],
}


@pytest.mark.parametrize(("user", "name"), [(x, name) for x in PRIVATE for name in PRIVATE[x]])
def test_a_private_interface_is_still_there(user, name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} has moved, and {user} needs it")


@pytest.mark.parametrize(
    ("package", "attribute"), [("accelerate", "_old_forward"), ("kernels", "_kernel_repo")]
)
def test_a_private_attribute_that_the_patch_reads_is_still_set(package, attribute):
    folder = Path(inspect.getfile(pytest.importorskip(package))).parent
    assert any(attribute.encode() in path.read_bytes() for path in folder.rglob("*.py")), (
        f"{package} no longer sets {attribute}, and torch_bridge/_transformers/patch.py reads it"
    )


def test_jaxtyping_still_keeps_the_axes_that_declarations_read():
    assert Float[Array, "B T"].dim_str == "B T"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{x.name}" for x in node.names)
        elif isinstance(node, ast.Import):
            yield from (x.name for x in node.names)


def imports(package):
    return [name for path in (ROOT / package).rglob("*.py") for name in imports_of(path)]


def test_imports_point_one_way():
    assert not [x for x in imports("pallas_kernels") if x.startswith(("q7x2_jax", "torch"))]
    assert not [x for x in imports("q7x2_jax") if x.startswith("torch")]
    ours = [x for x in imports("torch_bridge") if x.startswith("q7x2_jax")]
    assert ours and not [x for x in ours if "._" in x and not x.startswith("q7x2_jax._core.")]


def test_the_bridge_imports_only_the_kernels_runtime():
    ours = [x for x in imports("torch_bridge") if x.startswith("pallas_kernels.")]
    assert ours and not [x for x in ours if not x.startswith("pallas_kernels.runtime.")]


def folder_imports(root):
    """For each folder, which of its subfolders import which. Its own files count as one more."""
    graphs = {}
    for path in (root / "pallas_kernels").rglob("*.py"):
        user = path.parent.relative_to(root)
        for name in imports_of(path):
            target = Path(*name.split("."))
            used = next(x for x in (target, *target.parents) if (root / x).is_dir())
            if used.parts[:1] == ("pallas_kernels",) and used != user:
                common = Path(os.path.commonpath([user, used]))
                a, b = (Path(*x.parts[: len(common.parts) + 1]) for x in (user, used))
                graphs.setdefault(common, {}).setdefault(a, set()).add(b)
    return graphs


def test_no_folders_of_the_kernels_import_each_other():
    graphs = folder_imports(ROOT)
    for graph in graphs.values():
        graphlib.TopologicalSorter(graph).prepare()  # Raises, and names the folders of a cycle.
    rule = Path("pallas_kernels/delta_rule")
    assert rule / "scan" in graphs[rule][rule / "head_gate"]
    assert rule / "head_gate" not in graphs[rule][rule / "channel_gate"]
    assert rule / "channel_gate" not in graphs[rule][rule / "head_gate"]


def test_importing_the_ops_loads_no_mosaic_code():
    program = "import sys, q7x2_jax; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    ours = [x for x in done.stdout.split() if x.startswith("pallas_kernels")]
    assert ours and not [x for x in ours if "mosaic" in x or "hopper" in x]


def test_the_torch_ops_signatures_are_up_to_date():
    assert stubs.PATH.read_text() == stubs.stubs(), "run: make stubs"

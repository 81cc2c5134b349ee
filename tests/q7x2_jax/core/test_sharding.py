"""Every op keeps its inputs' sharding, on each kind of mesh axis, and gets one device's results."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import q7x2_jax
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.declaration import DECLARATIONS
from tests.support import HAS_GPU, TRITON_CALL, assert_close, is_float, normal
from tests.support.meshes import compile_quickly, lower_for_h100s, make_mesh, place, traffic
from tests.support.rule import rule_inputs
from tests.support.samples import RESUMED, sample_ids, samples
from torch_bridge._core.definition import Definition
from torch_bridge._core.dtensor import roles

MESH_AXES = {
    "batch": "data",
    "rows 3": "data",
    "rows 2": "time",
    "heads": "model",
    "rows 1": "model",
}
SIZES = {"data": 2, "time": 2, "model": 2}
# Their sequences share an axis or a pool.
UNCUT = [("parametric_attention", 0), ("parametric_attention_pool", 0), ("_causal_conv1d_split", 1)]
# The torch layers give these only plain tensors.
CALLS = [x for x in sample_ids() if x[0] not in ("_mixer_step", "_row_products", "_rule_summary")]


def with_gradients(function, arrays):
    """The results, and the gradients of a function of them unless there is a pool."""
    floats = {name: x for name, x in arrays.items() if is_float(x)}
    if "state_indices" in arrays or not floats:
        return jax.tree.leaves(function(arrays)), {}
    results, pull_back = jax.vjp(lambda xs: jax.tree.leaves(function(arrays | xs)), floats)
    return results, pull_back([jnp.cos(x) for x in results])[0]


@cache
def sample(name, index):
    """The op on a dict of arrays, the arrays, the specs that their annotations allow, and more."""
    op = DECLARATIONS[name.lstrip("_")].function
    signature = Definition(name, op, None).signature
    tensors, options = signature.split(*samples("cpu", length=6)[name][index])
    given = [x if x is None else x.detach().numpy() for x in tensors]
    given = [x.astype(np.int32) if x is not None and x.dtype == np.int64 else x for x in given]
    arrays = {key: x for key, x in zip(signature.tensor_names, given, strict=True) if x is not None}
    options = dict(zip(signature.option_names, options, strict=True))

    def function(arrays, implementation="xla"):
        if implementation == "xla" and (name, index) == RESUMED:
            implementation = "triton"
        named = {"implementation": implementation} if "implementation" in options else {}
        return op(**arrays, **options | named)

    shapes, declared = (
        [x if x is None else Spec(x.shape, x.dtype) for x in given],
        DECLARATIONS[name.lstrip("_")],
    )
    inputs, outputs = roles(
        Definition(name, op, declared.describe, declared), shapes, options.values()
    )
    kept = {role for own in inputs for role in own}
    specs = {
        key: P(*map(MESH_AXES.get, own))
        for key, own in zip(signature.tensor_names, inputs, strict=True)
        if key in arrays
    }
    if inputs[0][0] == "batch" and len(given[0]) % 2:
        arrays |= {k: np.concatenate([x, x[::-1]]) for k, x in arrays.items() if "data" in specs[k]}
    out_specs = [
        P(*(MESH_AXES.get(x) if x in kept else None for x in own)) for own in outputs if own
    ]
    wanted = compile_quickly(partial(with_gradients, function), arrays)(arrays)
    return function, arrays, specs, out_specs, wanted


def program(function, kind, specs, out_specs):
    if kind == "Manual":
        inner = function
        function = jax.shard_map(
            lambda arrays: jax.tree.leaves(inner(arrays)), in_specs=(specs,), out_specs=out_specs
        )
    return partial(with_gradients, function), make_mesh(kind.replace("Manual", "Auto"), **SIZES)


def assert_all_close(got, wanted):
    jax.tree.map(partial(assert_close, bound=1e-5), got, wanted)


@pytest.mark.parametrize(
    ("name", "index", "kind", "implementation"),
    [
        *((*call, *way) for call in CALLS for way in [("Auto", "triton"), ("Explicit", "xla")]),
        ("fused_gdn_gating", 0, "Manual", "triton"),
        ("gated_rmsnorm", 0, "Manual", "xla"),
    ],
)
def test_results_and_gradients_stay_sharded(name, index, kind, implementation):
    function, arrays, specs, out_specs, wanted = sample(name, index)
    assert any(out_specs[0]) != ((name, index) in UNCUT)
    function = partial(function, implementation=implementation)
    if name == "patch_embed":  # Its kernels' gradients have 16 bits, so XLA's differ by the bound.
        wanted = compile_quickly(partial(with_gradients, function), arrays)(arrays)
    run, mesh = program(function, kind, specs, out_specs)
    with jax.set_mesh(mesh):
        placed = place(mesh, arrays, specs)
        compiled = compile_quickly(run, placed)
        results, gradients = got = compiled(placed)
    assert_all_close(got, wanted)
    pairs = [*zip(results, out_specs, strict=True), *((x, specs[k]) for k, x in gradients.items())]
    for x, spec in pairs:
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), x.ndim)
    # Only the gradients of what devices share are summed, at most once along each mesh axis.
    moved, first = traffic(compiled), next(iter(specs.values()))
    shared = [arrays[k].size for k in gradients if set(first) - {None} - set(specs[k])]
    assert set(moved) <= {"all-reduce"} and moved.total() <= 3 * sum(shared)


@pytest.mark.parametrize(("name", "index"), CALLS)
def test_gpus_get_the_kernels_inside_shard_map(name, index):
    function, arrays, specs, out_specs, _ = sample(name, index)
    run, mesh = program(partial(function, implementation=None), "Manual", specs, out_specs)
    text = lower_for_h100s(run, mesh, arrays, specs).as_text()
    assert (TRITON_CALL in text) != (name == "cu_seqlens_from_segment_ids")


def rule(arrays, **options):
    return q7x2_jax.chunk_gated_delta_rule(**arrays, output_final_state=True, **options)


RULE_INPUTS = rule_inputs(2, 8, (2, 4), (4, 4))


@cache
def rule_on_one_device():
    return compile_quickly(partial(with_gradients, rule), RULE_INPUTS)(RULE_INPUTS)


def rule_specs(*tokens):
    return {name: P(*tokens[: x.ndim]) for name, x in RULE_INPUTS.items()} | {"initial_state": P()}


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        ("Auto", rule_specs(None, "data", None, "model")),
        ("Auto", rule_specs() | {"v": P(None, None, ("data", "model"))}),
        (("Explicit", "Auto"), rule_specs("data", None, "model")),
        ("Explicit", rule_specs("data") | {"k": P(None, "model"), "v": P("model", None, "data")}),
    ],
    ids=["time and head size", "more devices than key heads", "mixed axes", "arrays at odds"],
)
def test_other_shardings_give_the_right_result(kind, specs):
    mesh = make_mesh(kind, data=2, model=2)
    placed = place(mesh, RULE_INPUTS, specs)
    with jax.set_mesh(mesh):
        got = compile_quickly(partial(with_gradients, rule), placed)(placed)
    assert_all_close(got, rule_on_one_device())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (P(None, "data"), "dimension 1 is sharded over 'data': each device needs all.*parallel"),
        (P(None, None, None, "model"), "dimension 3 is sharded over 'model'"),
    ],
)
def test_an_explicit_cut_that_needs_a_gather_raises(spec, message):
    mesh = make_mesh("Explicit", data=2, model=2)
    with pytest.raises(ValueError, match=message):
        rule(place(mesh, RULE_INPUTS, rule_specs() | {"q": spec}))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mapped_axis_stays_sharded_without_a_mesh_in_context(kind):
    x, weight = normal(np.random.default_rng(0), 4, 2, 6, 8), np.arange(8, dtype=np.float32)
    mesh = make_mesh(kind, data=4, model=2)
    norm = jax.vmap(lambda x: q7x2_jax.gated_rmsnorm(x, x, weight))
    placed = jax.device_put(x, jax.NamedSharding(mesh, P("data", None, "model")))
    compiled = compile_quickly(norm, placed)
    assert_close(compiled(placed), q7x2_jax.reference.gated_rmsnorm(x, x, weight), 1e-5)
    assert not traffic(compiled)
    assert norm(placed).sharding.is_equivalent_to(placed.sharding, 4)  # Eagerly.


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_automatic_axes_get_the_kernels_when_xla_calls_back():
    mesh = make_mesh("Auto", data=2, model=2)
    lowered = lower_for_h100s(rule, mesh, RULE_INPUTS, rule_specs("data", None, "model"))
    assert "CustomSPMDPartitioning" in lowered.as_text()
    # XLA partitions the program before it finds that a CPU cannot run a GPU's kernel.
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"xla\.gpu\.triton"):
        lowered.compile(device_assignment=tuple(mesh.devices.flat))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Explicit", "Manual"])
def test_the_kernels_run_on_a_mesh_of_one_gpu(kind):
    arrays = rule_inputs(2, 200, (2, 4), dtype="bfloat16")
    specs = rule_specs("data", None, "model") | {"initial_state": P("data", "model")}
    run, like = program(rule, kind, specs, [specs["v"], specs["initial_state"]])
    mesh = jax.make_mesh((1, 1, 1), like.axis_names, like.axis_types, devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        got = jax.jit(run)(place(mesh, arrays, specs))
    wanted = jax.jit(partial(with_gradients, rule))(arrays)
    jax.tree.map(np.testing.assert_array_equal, got, wanted)

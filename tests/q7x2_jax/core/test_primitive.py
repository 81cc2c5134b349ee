"""What every op gets from being a pair of primitives, shown on the chunked rule."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2_jax import FallbackWarning, chunk_gated_delta_rule, reference
from q7x2_jax._core.dispatch import warn_once
from tests.support import HAS_GPU, TRITON_CALL, assert_close, lower_for_cuda
from tests.support.rule import rule_inputs


def small(seed=0, **changes):
    return rule_inputs(**{"batch": 2, "length": 20, "sizes": (16, 16), "seed": seed} | changes)


def loss(rule, arrays, **options):
    out, state = rule(**arrays, output_final_state=True, **options)
    return jnp.sum(jnp.sin(out)) + jnp.sum(jnp.cos(state))


def assert_same_as_reference(transformed, implementation):
    got = jax.jit(
        partial(transformed, partial(chunk_gated_delta_rule, implementation=implementation))
    )()
    wanted = jax.jit(partial(transformed, reference.chunk_gated_delta_rule))()
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), got, wanted)


def test_nested_vmap_of_grad_with_some_inputs_shared(implementation):
    arrays = small()
    values = np.stack([small(seed)["v"] for seed in range(3)], axis=2)
    offsets = np.int32([[[0, 20], [3, 11]], [[5, 5], [0, 19]]])

    def transformed(rule):
        def gradients(v, cu_seqlens):
            return jax.grad(partial(loss, rule, cu_seqlens=cu_seqlens))(arrays | {"v": v})

        return jax.vmap(jax.vmap(gradients, (2, None)), (None, 0))(values, offsets)

    assert_same_as_reference(transformed, implementation)


def test_grad_through_scan_and_checkpoint(implementation):
    arrays = small()

    def transformed(rule):
        def total(arrays):
            @jax.checkpoint
            def layer(state, _):
                out, state = rule(**arrays | {"initial_state": state}, output_final_state=True)
                return state, jnp.sum(out**2)

            return jax.lax.scan(layer, arrays["initial_state"], length=3)[1].sum()

        return jax.grad(total)(arrays)

    assert_same_as_reference(transformed, implementation)


def test_strict_options_and_64_bit_mode(implementation):
    arrays = small(dtype="bfloat16")
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("highest"),
    ):
        offsets = jnp.array([[0, 20], [3, 11]], jnp.int64)
        got, _ = chunk_gated_delta_rule(**arrays, cu_seqlens=offsets, implementation=implementation)
    wanted, _ = reference.chunk_gated_delta_rule(**arrays, cu_seqlens=np.asarray(offsets))
    assert_close(got, wanted, 5e-3)


def test_a_second_derivative_raises():
    arrays = small()
    first = jax.grad(lambda v: loss(chunk_gated_delta_rule, arrays | {"v": v}))
    with pytest.raises(NotImplementedError, match="first derivatives in reverse mode only"):
        jax.grad(lambda v: first(v).sum())(arrays["v"])


def test_each_pass_is_one_equation():
    text = str(jax.make_jaxpr(jax.grad(partial(loss, chunk_gated_delta_rule)))(small()))
    assert text.count("q7x2_chunk_gated_delta_rule[") == 1
    assert text.count("q7x2_chunk_gated_delta_rule_backward[") == 1


@pytest.mark.parametrize(("implementation", "kernels"), [(None, 6), ("triton", 6), ("xla", 0)])
def test_the_choice_follows_the_device_that_is_lowered_for(implementation, kernels):
    function = jax.grad(partial(loss, chunk_gated_delta_rule, implementation=implementation))
    assert lower_for_cuda(function, small()).count(TRITON_CALL) == kernels
    on_cpu = jax.jit(function).trace(small()).lower(lowering_platforms=("cpu",))
    assert TRITON_CALL not in on_cpu.as_text()


@pytest.mark.parametrize(
    ("card", "key_size", "reason"),
    [("NVIDIA H100", 300, "keys of up to 256"), ("Tesla T4", 16, "compute capability 8.0")],
)
def test_settling_for_xla_warns_once_and_a_named_kernel_raises(card, key_size, reason):
    def lower(length, **options):
        arrays = small(length=length, sizes=(key_size, 16))
        return lower_for_cuda(partial(loss, chunk_gated_delta_rule, **options), arrays, card=card)

    with pytest.warns(FallbackWarning, match=reason):
        assert TRITON_CALL not in lower(20)
    lower(21)  # A second warning would be an error here.
    with pytest.raises(ValueError, match=f'implementation="triton": .*{reason}'):
        lower(20, implementation="triton")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_mosaic_raises_on_a_cpu():
    with pytest.raises(ValueError, match='implementation="mosaic"'):
        chunk_gated_delta_rule(**small(), implementation="mosaic")


def test_importing_starts_no_device_and_needs_no_torch():
    program = """
import sys, jax
options = dict(jax.config.values)
import q7x2_jax
assert "torch" not in sys.modules and "flax" not in sys.modules
import torch_bridge
assert not q7x2_jax._core.jax_internals.backends_are_initialized()
assert options.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def output_of(**options):
    warn_once.cache_clear()
    return jax.jit(lambda arrays: chunk_gated_delta_rule(**arrays, **options)[0])


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_other_accelerators_get_xla_and_never_the_interpreter(platform):
    with pytest.warns(FallbackWarning, match="NVIDIA") if platform == "rocm" else nullcontext():
        found = output_of().trace(small()).lower(lowering_platforms=(platform,))
    wanted = output_of(implementation="xla").trace(small()).lower(lowering_platforms=(platform,))
    assert found.as_text() == wanted.as_text()
    with pytest.raises(ValueError, match='"triton": the kernels need an NVIDIA GPU'):
        output_of(implementation="triton").trace(small()).lower(lowering_platforms=(platform,))


def test_an_export_for_cuda_has_kernels_only_if_they_are_asked_for():
    with pytest.warns(FallbackWarning, match=r"jax\.export refuses them") as caught:
        exported = jax.export.export(output_of(), platforms=["cpu", "cuda"])(small())
    assert TRITON_CALL not in exported.mlir_module()
    assert_close(exported.call(small()), reference.chunk_gated_delta_rule(**small())[0], 1e-4)

    advice = eval(str(caught[0].message).partition("disabled_checks=")[2])
    export = jax.export.export(
        output_of(implementation="triton"), platforms=["cuda"], disabled_checks=advice
    )
    assert TRITON_CALL in export(small()).mlir_module()

"""The kernels go all the way to machine code, and fit the cards, with no GPU at hand."""

import re
from pathlib import Path

import jax
import pytest
import torch

from pallas_kernels import gated_norm, gating, rope
from pallas_kernels.parametric_attention import settings as attention
from pallas_kernels.runtime.card import H100, Card
from pallas_kernels.runtime.launch import launch_p
from pallas_kernels.runtime.standalone import Operand, triton_ir
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax._ops.attention.op import causal_attention  # noqa: F401
from tests.fingerprints import record
from tests.support.jobs import program_for
from tests.support.samples import sample_ids, samples, tensors_of
from torch_bridge._direct import triton_compiler
from torch_bridge._direct.plan import _SMALL_OPS, UNSERVED
from torch_bridge._direct.triton_compiler import compile_ir

triton = pytest.importorskip("triton")

CARDS = {"sm_80": Card(80, 108), "sm_86": Card(86, 72), "sm_89": Card(89, 58), "sm_90": H100}
CARDS |= {"sm_100": Card(100, 148), "sm_120": Card(120, 170)}
FUNCTIONS = {"_" * x.is_private + name: x.function for name, x in DECLARATIONS.items()}
every_op = pytest.mark.parametrize(
    ("name", "index"), [x for x in sample_ids() if "segment" not in x[0]]
)
every_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def lowered(name, args, kwargs, card):
    """Forward and backward consist of launches and the small ops that the bridge can replay."""
    passes = [False, True][: 1 + any(x.requires_grad for x in tensors_of(args))]
    kwargs = kwargs | {"implementation": "triton"}
    programs = (program_for(FUNCTIONS[name], args, kwargs, card, backward=x) for x in passes)
    steps = [step for program in programs for step in program.steps]
    if DECLARATIONS[name.lstrip("_")].in_torch:
        assert {step.primitive.name for step in steps} - set(_SMALL_OPS) == {launch_p.name}
    launches = {step.params["kernel"]: step for step in steps if step.primitive is launch_p}
    return {
        kernel: triton_ir(kernel, *(list(map(Operand.of, x)) for x in (step.inputs, step.outputs)))
        for kernel, step in launches.items()
    }


def options_of(kernel):
    return {"warps": kernel.warps, "stages": kernel.stages, "fuses": not kernel.same_bits}


def assert_compiles(kernel, text, card, old_driver=False):
    options = {"name": kernel.name, **options_of(kernel)}
    binary = compile_ir(text, capability=card.capability, old_driver=old_driver, **options)
    assert binary.image.startswith(b"\x7fELF") or b".entry" in binary.image
    if old_driver and not binary.image.startswith(b"\x7fELF"):
        assert b".version 8." in binary.image and b"wgmma" not in binary.image
    assert binary.shared_bytes <= card.shared_bytes, kernel.name


@pytest.fixture
def assert_changed_ones_compile(request):
    """Passes over a call's kernels that are in the record, and adds the others once they pass."""

    def check(name, args, kwargs, card, old_driver=False):
        target = triton.__version__, Path(triton_compiler.__file__).read_text(), old_driver
        target += card.capability, card.shared_bytes
        known, fingerprints = record.known(record.COMPILED), []
        for kernel, text in lowered(name, args, kwargs, card).items():
            code = text.replace(f"@{kernel.name}(", "@(")
            fingerprints.append(record.digest(code, options_of(kernel), target))
            if fingerprints[-1] not in known:
                assert_compiles(kernel, text, card, old_driver)
        if not known.issuperset(fingerprints):
            line = f"Triton {triton.__version__}, JAX {jax.__version__}, {request.node.name}"
            record.update(record.COMPILED, {line: fingerprints})

    return check


def sample(name, index):
    return samples("meta", dtype=torch.bfloat16)[name][index]


@every_op
def test_every_op_lowers_with_its_sizes_as_arguments(name, index):
    for kernel, text in lowered(name, *sample(name, index), H100).items():
        has_no_length = name == "_row_products" or kernel.name in (
            "kda_masks",
            "delta_rule_restore",
        )
        assert ("(%size0: i32" in text) != has_no_length


def compile_product(**options):
    ((kernel, text), *_) = (
        x for x in lowered(*LARGEST_TILES["patches"], H100).items() if "tt.dot" in x[1]
    )
    return compile_ir(text, name=kernel.name, **options_of(kernel), **options).image


def test_an_old_driver_gets_ptx_that_it_reads():
    assert re.search(
        rb"\.version 8\.0\s+\.target sm_80", compile_product(capability=90, old_driver=True)
    )


def test_blackwell_gets_amperes_products():
    image = compile_product(capability=103)
    assert b"mma.sync" in image and b"tcgen05" not in image


def test_the_triton_package_takes_the_lowered_kernels():
    for kernel, text in lowered("patch_embed", *sample("patch_embed", 0), H100).items():
        assert_compiles(kernel, text, H100)


def test_only_what_has_changed_is_compiled_again(
    assert_changed_ones_compile, monkeypatch, tmp_path
):
    compiled, (args, kwargs) = [], sample("gated_rmsnorm", 0)
    monkeypatch.setitem(globals(), "assert_compiles", lambda kernel, *_: compiled.append(kernel))
    monkeypatch.setattr(record, "COMPILED", tmp_path / "compiled.txt")
    record.COMPILED.touch()

    def count(card=H100, **options):
        compiled.clear()
        assert_changed_ones_compile("gated_rmsnorm", args, kwargs | options, card)
        return len(compiled)

    assert [count(), count(), count(eps=0.5), count(CARDS["sm_80"]), count()] == [2, 0, 2, 2, 2]
    monkeypatch.setattr(triton, "__version__", "another")
    assert count() == 2


@pytest.mark.cards
@every_op
@every_card
def test_every_op(assert_changed_ones_compile, card, name, index):
    assert_changed_ones_compile(name, *sample(name, index), card)


def rule(dtype, key_size, length=8192):
    k, v = empty(1, length, 1, key_size, dtype=dtype), empty(1, length, 2, 128, dtype=dtype)
    return (k, k, v), dict.fromkeys(["g", "beta"], empty(1, length, 2))


def channel_rule(dtype, key_size):
    qkv, gates = rule(dtype, key_size)
    raw = {"g": empty(1, 8192, 2, key_size, dtype=dtype), "a_log": empty(2), "normalize_qk": True}
    return qkv, gates | raw


def in_tree(qkv, gates):
    indices = {"cu_seqlens": empty(9, dtype=torch.int32), "parents": empty(8, dtype=torch.int32)}
    return qkv, gates | indices


def invariant(qkv, gates):
    return qkv, gates | {
        "batch_invariant": True,
        "state_layout": "resumable",
        "output_final_state": True,
    }


def summary(dtype, key_size):
    qkv, gates = rule(dtype, key_size)
    return tuple(x.detach() for x in qkv), gates


def patches(dtype, precision):
    arrays = empty(64, 1, 224, 224, dtype=dtype), empty(768, 1, 16, 16, dtype=dtype)
    return arrays, {"precision": precision}


def wide_rope(size):
    arrays = empty(64, 3 * size), empty(64, size), empty(64, dtype=torch.int32)
    return arrays, {"num_q_heads": 1, "num_kv_heads": 1, "q_weight": empty(size)}


def wide_gating(size):
    q, b = empty(1, 64, 1, size), empty(1, 64, 2)
    return (q, q), {"b": b, "a": b, "a_log": empty(2), "dt_bias": empty(2)}


def wide_rows(size):
    return (empty(900, size), empty(size), empty(9, dtype=torch.int32)), {}


def softmax_attention(dtype, size):
    q, k = empty(1, 8192, 2, 4, size, dtype=dtype), empty(1, 8192, 2, size, dtype=dtype)
    return (q, k, k), {"ends": empty(1, 8192, dtype=torch.int32)}


LARGEST_TILES = {
    "softmax": ("_causal_attention", *softmax_attention(torch.bfloat16, 256)),
    "softmax, 128": ("_causal_attention", *softmax_attention(torch.bfloat16, 128)),
    "softmax, float32": ("_causal_attention", *softmax_attention(torch.float32, 256)),
    "rule": ("chunk_gated_delta_rule", *rule(torch.bfloat16, 128)),
    "rule, 256": ("chunk_gated_delta_rule", *rule(torch.bfloat16, 256)),
    "rule, float16": ("chunk_gated_delta_rule", *rule(torch.float16, 128)),
    "rule, float32": ("chunk_gated_delta_rule", *rule(torch.float32, 128)),
    "rule, float32, 256": ("chunk_gated_delta_rule", *rule(torch.float32, 256)),
    "rule, channels": ("chunk_gated_delta_rule", *channel_rule(torch.bfloat16, 128)),
    "rule, channels, 256": ("chunk_gated_delta_rule", *channel_rule(torch.float16, 256)),
    "rule, channels, float32": ("chunk_gated_delta_rule", *channel_rule(torch.float32, 128)),
    "tree, 256": ("chunk_gated_delta_rule", *in_tree(*rule(torch.bfloat16, 256))),
    "same bits": ("chunk_gated_delta_rule", *invariant(*rule(torch.bfloat16, 128))),
    "same bits, channels": (
        "chunk_gated_delta_rule",
        *invariant(*channel_rule(torch.bfloat16, 128)),
    ),
    "summary": ("_rule_summary", *summary(torch.float32, 128)),
    "decode": ("recurrent_gated_delta_rule", *rule(torch.bfloat16, 256, length=1)),
    "drafts": ("recurrent_gated_delta_rule", *rule(torch.bfloat16, 128, length=4)),
    "conv": ("causal_conv1d", (empty(1, 8192, 8192), empty(8192, 8)), {}),
    "gating": ("fused_gdn_gating", *wide_gating(gating.LARGEST_WIDTH)),
    "norm": ("gated_rmsnorm", (x := empty(64, gated_norm.LARGEST_WIDTH), x, x[0]), {}),
    "rope": ("split_qkv_rmsnorm_rope", *wide_rope(rope.LARGEST_HEAD)),
    "attention": ("parametric_attention", *wide_rows(attention.LARGEST_WIDTH)),
    "pool": ("parametric_attention_pool", *wide_rows(attention.LARGEST_WIDTH)),
    "patches": ("patch_embed", *patches(torch.bfloat16, "tf32")),
    "patches, tf32": ("patch_embed", *patches(torch.float32, "tf32")),
    "patches, tf32x3": ("patch_embed", *patches(torch.float32, "tf32x3")),
}


@pytest.mark.cards
@pytest.mark.parametrize("case", LARGEST_TILES)
@pytest.mark.parametrize("card", [x for x in CARDS if x != "sm_89"])  # It has sm_86's limits.
def test_the_largest_tiles(assert_changed_ones_compile, card, case):
    assert_changed_ones_compile(*LARGEST_TILES[case], CARDS[card])


@pytest.mark.cards
@pytest.mark.parametrize("case", [x for x in LARGEST_TILES if x.startswith(("rule", "patches"))])
def test_the_largest_products_for_hopper_with_an_old_driver(assert_changed_ones_compile, case):
    assert_changed_ones_compile(*LARGEST_TILES[case], H100, old_driver=True)


def test_a_summary_that_would_not_fit_is_refused():
    with pytest.raises(ValueError, match="take keys of up to 128 channels, got 256"):
        lowered("_rule_summary", *summary(torch.bfloat16, 256), H100)


def test_an_error_of_the_assembler_is_one_that_the_bridge_falls_back_on(monkeypatch):
    def fail(*_, **__):
        raise triton.runtime.errors.PTXASError("no such card")

    monkeypatch.setattr(triton, "compile", fail)
    with pytest.raises(UNSERVED, match=r"(?s)did not compile nothing.*no such card"):
        compile_ir("", name="nothing", capability=90, warps=1, stages=1)

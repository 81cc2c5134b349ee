"""flash-linear-attention's signatures, against transformers' torch version of its functions."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support import assert_close
from tests.support.models import BATCH, LENGTH, weighted_sum
from torch_bridge import fla

FORMS = {"chunk": fla.chunk_gated_delta_rule, "recurrent": fla.fused_recurrent_gated_delta_rule}
OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
ZIGZAG = SimpleNamespace(is_first_rank=None, layout="zigzag")
both_forms = pytest.mark.parametrize("rule", FORMS.values(), ids=FORMS)


def inputs(device="cpu", batch=BATCH, sequences=BATCH):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (2, 16), "k": (2, 16), "v": (4, 8), "g": (4,), "beta": (4,)}
    shapes = {name: (batch, LENGTH, *shape) for name, shape in shapes.items()}
    shapes["initial_state"] = sequences, 4, 16, 8
    found = {name: torch.randn(x, generator=generator).to(device) for name, x in shapes.items()}
    return found | {"g": -found["g"].abs() / 16, "beta": found["beta"].sigmoid()}


def definition(q, k, v, g, beta, initial_state):
    q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
    rule = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
    return rule(q, k, v, g, beta, initial_state=initial_state, **OPTIONS)


def assert_same(got, wanted):
    for x, y in zip(got, wanted, strict=True):
        assert_close(x, y, 1e-4)


def test_the_parameters_are_in_flas_order():
    shared = "scale initial_state output_final_state use_qk_l2norm_in_kernel"
    switches = "use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens"
    wanted = {
        "chunk": f"q k v g beta {shared} {switches} cu_seqlens_cpu chunk_indices cp_context "
        "return_intermediate_states disable_recompute use_graph max_num_seqs kwargs",
        "recurrent": f"q k v g gk gv beta {shared} use_gate_in_kernel A_log dt_bias "
        f"{switches} kwargs",
    }
    for name, rule in FORMS.items():
        assert list(inspect.signature(rule).parameters) == wanted[name].split()


@both_forms
def test_results(rule, device):
    assert_same(rule(**inputs(device), **OPTIONS), definition(**inputs(device)))


@both_forms
def test_raw_gates_and_transposed_states(rule, device):
    given = inputs(device)
    a_log, dt_bias = torch.linspace(-1, 1, 4).to(device), torch.linspace(-4, -2, 4).to(device)
    wanted, state = definition(
        **given
        | {
            "g": -a_log.exp() * functional.softplus(given["g"] + dt_bias),
            "beta": 2 * given["beta"].sigmoid(),
        }
    )
    given["initial_state"] = given["initial_state"].mT.contiguous()
    raw = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": dt_bias}
    raw |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    for name in ("state_v_first", "transpose_state_layout"):
        got = rule(**given, **raw, **{name: True}, **OPTIONS)
        assert_same(got, (wanted, state.mT))
        assert got[1].is_contiguous()


def test_gradients(device):
    given = {name: x.requires_grad_() for name, x in inputs(device).items()}
    got, wanted = (
        torch.autograd.grad(sum(map(weighted_sum, results)), list(given.values()))
        for results in (fla.chunk_gated_delta_rule(**given, **OPTIONS), definition(**given))
    )
    for name, x, y in zip(given, got, wanted, strict=True):
        assert_close(x, y, 1e-3 if name in ("g", "beta") else 1e-4, name)


def test_packing_scale_and_hints(device):
    given, bounds = inputs(device, batch=1, sequences=2), [0, 41, LENGTH]
    offsets = torch.tensor(bounds)
    got = fla.chunk_gated_delta_rule(
        **given,
        **OPTIONS,
        scale=1.0,
        cu_seqlens=offsets.to(device),
        cu_seqlens_cpu=offsets,
        chunk_size=32,
        disable_recompute=True,
    )
    states = given.pop("initial_state")
    pieces = zip(*(x.tensor_split(bounds[1:-1], dim=1) for x in given.values()), strict=True)
    outputs, finals = zip(*map(lambda x, s: definition(*x, s[None]), pieces, states), strict=True)
    assert_same(got, (16**0.5 * torch.cat(outputs, dim=1), torch.cat(finals)))


def test_without_gates_nothing_decays_and_writes_are_whole(device):
    given = inputs(device)
    g, beta = torch.zeros_like(given.pop("g")), torch.ones_like(given.pop("beta"))
    got = fla.fused_recurrent_gated_delta_rule(**given, **OPTIONS)
    assert_same(got, definition(**given, g=g, beta=beta))


@both_forms
def test_there_is_no_final_state_by_default(rule):
    out, state = rule(**inputs("meta"))
    assert out.shape == (BATCH, LENGTH, 4, 8) and state is None


@pytest.mark.parametrize(
    ("form", "options", "error", "message"),
    [
        ("chunk", {"cp_context": object()}, TypeError, "cp_context must be FLA's"),
        ("chunk", {"cp_context": ZIGZAG}, NotImplementedError, "'contiguous', got 'zigzag'"),
        ("chunk", {"return_intermediate_states": True}, NotImplementedError, "intermediate_states"),
        ("chunk", {"head_first": True}, TypeError, "head_first"),
        ("chunk", {"seq_idx": torch.zeros(BATCH, LENGTH)}, TypeError, "seq_idx"),
        ("chunk", {"chunk_size": 128}, ValueError, "chunk_size must be one of"),
        ("chunk", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ("chunk", {"use_gate_in_kernel": True}, ValueError, "needs A_log"),
        ("chunk", {"use_gate_in_kernel": True, "A_log": torch.ones(1)}, ValueError, "A_log must"),
        ("chunk", {"state_v_first": True, "transpose_state_layout": True}, ValueError, "not both"),
        ("recurrent", {"gk": torch.ones(1)}, NotImplementedError, "option gk"),
        ("recurrent", {"gv": torch.ones(1)}, NotImplementedError, "option gv"),
        ("recurrent", {"beta": torch.ones(BATCH, LENGTH, 4, 8)}, NotImplementedError, "channel"),
        ("recurrent", {"lower_bound": -5.0}, TypeError, "lower_bound"),
    ],
)
def test_an_option_that_cannot_be_served_raises(form, options, error, message):
    with pytest.raises(error, match=message):
        FORMS[form](**(inputs() | options))


@pytest.mark.parametrize("form", ["chunk", "recurrent"])
def test_what_flas_callers_pass(form, device):
    given = inputs(device)
    given["v"] = given["v"].half()
    with torch.autocast(device, torch.bfloat16):
        out, state = FORMS[form](**given, **OPTIONS, head_first=False, use_cache=True)
    assert out.dtype == given["q" if form == "chunk" else "v"].dtype
    wanted_out, wanted_state = definition(**given | {"v": given["v"].float()})
    assert_close(out, wanted_out.to(out.dtype), 1e-4)
    assert_close(state, wanted_state, 1e-4)


@pytest.mark.parametrize("rule", [*FORMS.values(), fla.chunk_kda, fla.fused_recurrent_kda])
def test_every_function_takes_the_keywords_that_the_docs_list(rule):
    given = inputs()
    if "kda" in rule.__name__:
        given["g"] = given["g"][..., None].expand(-1, -1, -1, 16)
    idle = {"safe_gate": True, "disable_recompute": True, "use_graph": True, "max_num_seqs": 2}
    idle |= {"chunk_size": 64, "chunk_indices": torch.zeros(2, 2), "head_first": False}
    idle |= dict.fromkeys(["cu_seqlens_cpu", "cp_context", "gk", "gv", "lower_bound"])
    got = rule(**given, **OPTIONS, **idle, return_intermediate_states=False)
    assert_same(got, definition(**inputs()))
    for lacking in ({"gv": given["v"]}, {"return_intermediate_states": True}, {"beta": given["v"]}):
        with pytest.raises(NotImplementedError):
            rule(**given | lacking)

import json
import re
from pathlib import Path

import pytest

from q7x2_jax import cost
from q7x2_jax._command import decoder
from q7x2_jax._command.blocks import ModelStep
from q7x2_jax._command.decoder import Decoder
from q7x2_jax.shapes import built_in_models, generate_rows
from q7x2_jax.shapes._models import find_model, read_stack
from tests.support.devices import write_profile

SMALL = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 160,
    "vocab_size": 1000,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR = {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
LINEAR |= {f"linear_{x}_head_dim": 16 for x in ("key", "value")} | {"full_attention_interval": 3}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}


@pytest.fixture
def build(q7x2):
    def build(changes, step, tp=1):
        Path("config.json").write_text(json.dumps(SMALL | changes))
        return Decoder(read_stack(find_model("config.json"), tp), step)

    return build


def events(model, name):
    return [x for x in cost.estimate(model, model.arrays).events if x.name == name]


def flops(model, *names):
    return sum(x.flops for name in names for x in events(model, name))


@pytest.mark.parametrize(("tp", "q_heads", "kv_heads"), [(1, 4, 2), (4, 1, 1)])
def test_a_dense_stack_does_the_arithmetic_of_its_weights(build, tp, q_heads, kv_heads):
    layer = 64 * 16 * (2 * q_heads + 2 * kv_heads) + 3 * 64 * 160 // tp
    head = 64 * 1000 // tp
    prefill, decode = build({}, ModelStep(5, 10, 0), tp), build({}, ModelStep(5, 1, 10), tp)
    assert flops(prefill, "matmul", "row_products") == 2 * (5 * 10 * 3 * layer + 5 * head)
    assert flops(decode, "matmul", "row_products") == 2 * 5 * (3 * layer + head)
    assert flops(prefill, "attention") == 3 * 5 * q_heads * 55 * 4 * 16
    assert flops(decode, "attention") == 3 * 5 * q_heads * 11 * 4 * 16
    assert prefill.cache_bytes == 3 * 5 * 10 * 2 * kv_heads * 16 * 2


def test_a_sliding_window_bounds_attention_and_its_cache(build):
    prefill, decode = (
        build({"sliding_window": 4}, x) for x in (ModelStep(1, 10, 0), ModelStep(1, 1, 10))
    )
    assert flops(prefill, "attention") == 3 * 4 * (1 + 2 + 3 + 7 * 4) * 4 * 16
    assert flops(decode, "attention") == 3 * 4 * 4 * 4 * 16
    assert decode.cache_bytes == 3 * 4 * 2 * 2 * 16 * 2


def test_a_token_pays_only_for_its_experts(build):
    products = events(
        build(EXPERTS | {"first_k_dense_replace": 1}, ModelStep(1, 1, 10)), "expert_products"
    )
    active_weights = 2 * 2 * 3 * 64 * 32
    assert sum(x.flops for x in products) == 2 * active_weights
    assert 2 * active_weights < sum(x.bytes for x in products) < 2.1 * active_weights


def test_latent_attention_caches_only_the_latent(build):
    prefill = build(LATENT, ModelStep(1, 10, 0))
    assert prefill.cache_bytes == 3 * 10 * (32 + 8) * 2
    assert flops(prefill, "attention") == 3 * 4 * 55 * 4 * 24
    shorter, longer = (flops(build(LATENT, ModelStep(1, 1, past)), "matmul") for past in (10, 11))
    assert longer - shorter == 3 * 4 * 2 * (40 + 32)


def test_copied_layers_cost_what_traced_ones_do(build):
    model = build(
        LINEAR | EXPERTS | {"num_hidden_layers": 6, "mlp_only_layers": [0]}, ModelStep(2, 8, 0)
    )

    def every_layer(arrays):
        x, caches = decoder.rows_at(arrays["embedding"], arrays["ids"]), []
        for region in model._regions:
            x, cache = decoder._layer(x, model._blocks[region], arrays["layers"][region])
            caches.append(cache)
        return decoder.rms_norm(x[:, -1], arrays["norm"], 1e-6) @ arrays["head"].T, caches

    assert model._regions == [0, 1, 2, 1, 1, 2]
    assert cost.estimate(model, model.arrays) == cost.estimate(every_layer, model.arrays)


# In billions, from the models' names and cards, which may also count a vision tower.
PUBLISHED = {"DeepSeek-V3": 671, "GLM-5.1": 744}


@pytest.mark.parametrize("name", built_in_models())
def test_a_built_in_model_has_the_size_in_its_name(name):
    billions = PUBLISHED.get(name) or float(re.search(r"-([\d.]+)B", name)[1])
    weights = Decoder(read_stack(find_model(name), 1), ModelStep(1, 1, 0)).weight_bytes / 2e9
    assert weights == pytest.approx(billions, abs=0.05 if billions < 1 else max(0.5, billions / 40))


def test_the_report_and_the_trace(q7x2):
    device = write_profile(Path())
    line = f"estimate olmo-hybrid-7b --tokens 64 --batch 3 --tp 2 --device {device} --trace t.json"
    result = q7x2(line)
    heading, prefill, decode, summary, remarks = result.stdout.split("\n\n")
    assert heading.startswith("Olmo-Hybrid-7B on each of 2 × plain")
    assert "24 × linear attention + MLP, 8 × full attention + MLP" in heading
    assert re.search(r"^chunk_gated_delta_rule +24 ", prefill, re.MULTILINE)
    assert re.search(r"^mixer_step +24 ", decode, re.MULTILINE)
    assert "Left out:\n- Communication between the 2 GPUs" in remarks
    assert "model_type" not in remarks

    figures = re.findall(r"([\d,.]+) ms, ([\d,]+) tokens/s", summary)
    (first, speed), (second, _) = ([float(x.replace(",", "")) for x in row] for row in figures)
    assert speed == round(3 * 64 / first * 1e3)
    trace = [x for x in json.loads(Path("t.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert max(x["ts"] + x["dur"] for x in trace) / 1e3 == pytest.approx(first + second, abs=0.01)


def test_it_says_what_it_assumes_of_a_config(q7x2):
    config = {"quantization_config": {"bits": 4}, "text_config": SMALL | {"model_type": "novel"}}
    Path("config.json").write_text(json.dumps(config))
    report = q7x2("estimate . --tokens 8").stdout
    assert "Quantisation" in report
    assert "model_type 'novel'" in report
    assert "Communication" not in report


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, "--tp 3", "cannot be split over 3 GPUs. --tp may be 1, 2, 4\n"),
        (LINEAR, "--tp 4", "--tp may be 1, 2\n"),
        ({}, "--device H1000", "unknown device 'H1000'"),
        ({}, "--batch 9999999", "must be at most 16,777,216"),
        ({}, "--trace a/t.json", "there is no folder"),
        ({}, "--trace config.json", "config.json is an input"),
        ({"vocab_size": None}, "", "config.json lacks vocab_size"),
        ({"num_hidden_layers": 10**6}, "", "num_hidden_layers must be at most 1000"),
        ({"layer_types": ["full_attention"]}, "", "layer_types has 1 entries for 3 layers"),
        ({"layer_types": ["conv"] * 3}, "", "got 'conv'"),
        ({"layer_types": ["linear_attention"] * 3}, "", "lacks linear_num_key_heads"),
        ({"mamba_d_state": 16}, "", "state-space layers"),
        (EXPERTS | {"num_experts_per_tok": 17}, "", "at most the 16 experts"),
    ],
)
def test_bad_input_gets_one_line(q7x2, changes, options, message):
    Path("config.json").write_text(json.dumps(SMALL | changes))
    result = q7x2(f"estimate config.json --tokens 8 {options}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


KIMI = SMALL | LATENT | {"model_type": "kimi_linear", "moe_intermediate_size": 32}
KIMI |= {"num_experts": 16, "num_experts_per_token": 2}
NESTED = {"num_heads": 2, "head_dim": 16, "kda_layers": [1, 3], "full_attn_layers": [2]}


def test_kimi_linears_own_spelling(q7x2):
    Path("config.json").write_text(json.dumps(KIMI | {"linear_attn_config": NESTED}))
    report = q7x2("estimate . --tokens 64").stdout
    kinds = "1 × linear attention + MLP, 1 × full attention + MoE, 1 × linear attention + MoE"
    assert kinds in report
    assert re.search(r"^chunk_gated_delta_rule +2 ", report, re.MULTILINE)
    assert "model_type" not in report
    row = next(generate_rows("chunk_gated_delta_rule", ["."]))
    assert row.input_shapes[3:] == [(1, 1, 2, 16), (1, 1, 2)]


@pytest.mark.parametrize(
    ("nested", "message"),
    [
        ([], "linear_attn_config must be an object, got"),
        (NESTED | {"head_dim": "16"}, "head_dim must be a whole number"),
        (NESTED | {"kda_layers": [0, 2]}, "must be the layers from 1 to 3, each once"),
    ],
)
def test_a_bad_linear_attn_config_is_named(nested, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(KIMI | {"linear_attn_config": nested}))
    with pytest.raises(ValueError, match=message):
        read_stack(find_model(tmp_path), 1)


def test_kimi_k3s_latent_experts_and_full_rank_gates_are_counted(build, q7x2):
    def parameters(nested=NESTED, **changes):
        config = KIMI | changes | {"linear_attn_config": nested}
        return build(config, ModelStep(1, 1, 0)).weight_bytes // 2

    plain = parameters()
    # Two layers have 16 experts of three matrices, and get two projections.
    assert parameters(routed_expert_hidden_size=24) - plain == 2 * (16 * 3 * 32 * -40 + 2 * 64 * 24)
    assert parameters(mla_use_output_gate=True) - plain == 64 * 4 * 16
    full_rank = NESTED | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
    assert parameters(full_rank) - plain == 2 * (64 * 32 - 64 * 16 - 16 * 32)

    text = KIMI | {"linear_attn_config": full_rank, "attn_res_block_size": 2, "hidden_act": "situ"}
    text |= {"routed_expert_hidden_size": 24, "mla_use_output_gate": True}
    Path("config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))
    assert "Attention over earlier layers" in q7x2("estimate . --tokens 64").stdout

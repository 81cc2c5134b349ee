import json
from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from q7x2_jax._core.configs.stack import Attention, LayerOptions, LinearAttention
from q7x2_jax._core.reading import LARGEST_FILE
from q7x2_jax.nn._config import read_config
from q7x2_jax.shapes import built_in_models, generate_rows
from q7x2_jax.shapes._grids import GRIDS
from q7x2_jax.shapes._models import find_model, read_stack
from tests.support.strategies import damaged, examples, json_values

HEADS = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
LAYER_KEYS = [
    *LINEAR,
    "model_type",
    "text_config",
    "hidden_act",
    "output_gate_type",
    "rms_norm_eps",
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "config.json"

    def read(config):
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return find_model(path)

    return read


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (HEADS, (8, 2, 128, 128)),
        (HEADS | {"head_dim": None, "num_key_value_heads": None}, (8, 8, 128, 128)),
        (HEADS | {"head_dim": 256.0, "partial_rotary_factor": 0.25}, (8, 2, 256, 64)),
        (HEADS | {"rope_parameters": {"partial_rotary_factor": 0.5}}, (8, 2, 128, 64)),
        (
            HEADS | {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}},
            (8, 2, 128, 64),
        ),
        (HEADS | {"rotary_dim": 32}, (8, 2, 128, 32)),
        (HEADS | {"rotary_pct": 0.25}, (8, 2, 128, 32)),
        (HEADS | {"multi_query": True}, (8, 1, 128, 128)),
        (HEADS | {"model_type": "olmo_hybrid", "rope_parameters": None}, (8, 2, 128, 0)),
        ({"n_embd": 768, "n_head": 12}, (12, 12, 64, 64)),
        ({"num_attention_heads": 5, "head_dim": 7, "text_config": HEADS}, (8, 2, 128, 128)),
        ({"model_type": "qwen3_5_moe", "text_config": HEADS}, (8, 2, 256, 64)),
        (HEADS | {"model_type": "qwen3_5_text", "rotary_dim": 32, "n_head": 4}, (8, 2, 256, 64)),
        ({"thinker_config": {"text_config": HEADS}}, (8, 2, 128, 128)),
    ],
)
def test_attention(read, config, expected):
    assert read(config).attention == Attention(*expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    text = json.dumps(HEADS | LINEAR | {"_name_or_path": "C:/Zoë"}, ensure_ascii=False)
    assert read(text.encode(encoding)).linear == LinearAttention(2, 4, 32, 64, 4, LayerOptions())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"", "is empty"),
        (b'{\n"hidden_size": 8,\n"a" 1}', "line 3: not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"head_dim": ' + b"9" * 5000 + b"}", "endless number"),
        (b" " * (LARGEST_FILE + 1), "limit of 8 MiB"),
        (b'{"head_dim": 8, "head_dim": 16}', "'head_dim' twice"),
        ([1, 2], "must hold a JSON object"),
        ({"vision_config": HEADS}, "lacks num_attention_heads"),
        ({"num_attention_heads": 8}, "lacks hidden_size"),
        (HEADS | {"num_attention_heads": "8"}, "num_attention_heads must be a whole .*, got '8'"),
        (HEADS | {"num_attention_heads": True}, "num_attention_heads must be a whole number"),
        (HEADS | {"head_dim": 0}, "head_dim must be a whole number from 1"),
        (HEADS | {"head_dim": float("nan")}, "head_dim must be a whole number"),
        (HEADS | {"hidden_size": 4}, "hidden_size must be at least the 8 heads"),
        (HEADS | {"num_key_value_heads": 3}, "a divisor of the 8 query heads, got 3"),
        (HEADS | {"partial_rotary_factor": 2}, "from 0 to 1, got 2"),
        (HEADS | {"rotary_dim": 130}, "at most the head size, 128, got 130"),
        (HEADS | {"global_head_dim": 512}, "only one size of attention head"),
        (HEADS | {"linear_num_key_heads": 2}, "lacks linear_num_value_heads"),
        (HEADS | LINEAR | {"linear_num_value_heads": 3}, "a multiple of the 2 key heads"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_config_names_the_file_and_the_cause(read, config, message):
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        read(config)


@examples(100)
@given(
    kv_heads=st.integers(1, 12),
    group=st.integers(1, 8),
    quarter=st.integers(1, 32),
    factor=st.sampled_from([0.25, 0.5, 1]),
    nested=st.booleans(),
)
def test_every_gpu_has_its_share_of_the_heads(read, kv_heads, group, quarter, factor, nested):
    size, q_heads = 8 * quarter, kv_heads * group
    config = {
        "hidden_size": q_heads * size,
        "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads,
        "partial_rotary_factor": factor,
    }
    path = read({"text_config": config} if nested else config).name
    rows = list(generate_rows("split_qkv_rmsnorm_rope", [path]))[::13]
    assert rows[0].output_shapes[0] == (1, q_heads * size)
    for row in rows:
        q, k, v = (width // size for _, width in row.output_shapes)
        tp = q_heads // q
        assert row.input_shapes == [(1, (q + k + v) * size), (size * factor,)]
        assert (q * tp, q % k, k) == (q_heads, 0, v)
        # The query heads of each GPU need just the KV heads that it has.
        for gpu in range(tp):
            assert len({head // group for head in range(gpu * q, gpu * q + q)}) == k


KEYS = sorted(
    {key for name in built_in_models() for key in find_model(name).config.values}
    | {"text_config", "layer_types", "mlp_layer_types", "mlp_only_layers", "sliding_window"}
    | {"rope_scaling", "rotary_dim", "multi_query", "decoder_sparse_step", "attn_output_gate"}
)


@examples(100)
@given(
    name=st.sampled_from(built_in_models()),
    damage=st.dictionaries(st.sampled_from(KEYS), json_values(KEYS), min_size=1, max_size=2),
)
def test_a_damaged_config_gives_real_shapes_or_one_line(read, name, damage):
    try:
        model = read(find_model(name).config.values | damage)
        rows = [next(generate_rows(op, [model.name]), None) for op in list(GRIDS)[:2]]
        stack = read_stack(model, 1)
    except ValueError as error:
        assert "config.json" in str(error)
        assert len(str(error).splitlines()) == 1
        return
    sizes = [size for row in rows if row for shape in row.input_shapes for size in shape]
    assert all(type(size) is int and size > 0 for size in [*sizes, stack.hidden, stack.vocabulary])


@examples(50)
@given(data=damaged(json.dumps(HEADS | LINEAR, indent=1).encode(), '{}[]":,.-e09 \n'))
def test_damaged_text_gives_the_sizes_that_it_holds_or_one_line(read, data):
    try:
        model = read(data)
    except ValueError as error:
        assert "config.json" in str(error)
        assert len(str(error).splitlines()) == 1
        return
    values = json.loads(data.decode("utf-8-sig", "replace"))
    heads = values["num_attention_heads"]
    size = values["hidden_size"] // heads
    assert model.attention == Attention(heads, values.get("num_key_value_heads", heads), size, size)
    assert model.linear is None or astuple(model.linear)[:5] == (*map(values.get, LINEAR), 4)


@examples(50)
@given(
    family=st.sampled_from(["qwen3_next", "qwen3_5", "qwen4", "olmo_hybrid"]),
    damage=st.dictionaries(st.sampled_from(LAYER_KEYS), json_values(LAYER_KEYS), max_size=2),
)
def test_the_flax_layer_gets_a_configs_sizes_or_an_error_that_names_the_config(family, damage):
    config = HEADS | LINEAR | {"model_type": family, "linear_conv_kernel_dim": 4} | damage
    try:
        _, arguments = read_config(config, False)
    except (TypeError, ValueError) as error:
        assert damage and str(error).startswith("config")
        return
    text = config.get("text_config") or config
    sizes = [arguments[x] for x in ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")]
    assert all(text.get(key) in (size, None) for key, size in zip(LINEAR, sizes, strict=True))
    assert all(type(size) is int and size > 0 for size in sizes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_config": "text.json"}, "text_config must be an object, got 'text.json'"),
        ({"linear_num_key_heads": "2"}, "linear_num_key_heads must be a whole number .* got '2'"),
        (
            {"model_type": "qwen4", "rms_norm_eps": None},
            "rms_norm_eps must be a number above 0, got None",
        ),
        ({"linear_allow_neg_eigval": None}, "linear_allow_neg_eigval must be true or false"),
    ],
)
def test_the_flax_layer_names_the_key_of_a_bad_value(changes, message):
    config = HEADS | LINEAR | {"model_type": "olmo_hybrid", "linear_conv_kernel_dim": 4}
    with pytest.raises(ValueError, match=message):
        read_config(config | changes, False)

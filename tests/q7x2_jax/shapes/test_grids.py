import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from q7x2_jax import shapes
from q7x2_jax._command import measure
from q7x2_jax.shapes import generate_rows
from q7x2_jax.shapes import generate_split_qkv_rmsnorm_rope_rows as rope_rows
from q7x2_jax.shapes._grid_file import GridFile
from q7x2_jax.shapes._grids import GRIDS

TOKENS = [1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768]


def heads_per_gpu(names):
    """The query and KV heads of each row of one token."""
    return [
        tuple(width // row.parameters["head_dim"] for _, width in row.output_shapes[:2])
        for row in rope_rows(names)
        if row.input_shapes[0][0] == 1
    ]


def test_a_row():
    row = next(rope_rows(["Qwen3-32B"]))
    assert row.input_shapes == [(1, 10240), (128,)]
    assert row.output_shapes == [(1, 8192), (1, 1024), (1, 1024)]
    assert row.extra_values == {
        "Input Data Types": "DT_BF16;DT_BF16",
        "Input Formats": "ND;ND",
        "Output Data Types": "DT_BF16;DT_BF16;DT_BF16",
        "Output Formats": "ND;ND;ND",
    }


def test_models_share_rows_and_latent_attention_has_none():
    rows = list(rope_rows(["Qwen3-32B", "Llama-3-70B", "DeepSeek-V3", "GLM-5.1"]))
    assert [row.input_shapes[0][0] for row in rows] == TOKENS * 5
    assert list(rope_rows(["DeepSeek-V3", "GLM-5.1"])) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3-32B", [(64, 8), (32, 4), (16, 2), (8, 1), (4, 1)]),
        ("Llama-3-70B", [(64, 8), (16, 2), (8, 1), (4, 1)]),
        ("Qwen3-Next-80B-A3B", [(16, 2), (8, 1), (4, 1), (2, 1), (1, 1)]),
        ("Qwen3.5-27B", [(24, 4), (12, 2), (6, 1), (3, 1)]),
        ("Olmo-Hybrid-7B", []),
    ],
)
def test_heads_are_divided_or_replicated(name, expected):
    assert heads_per_gpu([name]) == expected


def test_kv_heads_that_neither_divide_nor_replicate_are_skipped(tmp_path):
    config = {"num_attention_heads": 48, "num_key_value_heads": 6, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert heads_per_gpu([tmp_path]) == [(48, 6), (24, 3)]


def test_the_head_size_tells_rows_apart(tmp_path):
    for name, heads, size in (("a", 2, 128), ("b", 1, 256)):
        config = {"num_attention_heads": heads, "head_dim": size, "rotary_dim": 64}
        (tmp_path / name).write_text(json.dumps(config))
    rows = rope_rows([tmp_path / "a", tmp_path / "b"])
    same_shape = [row for row in rows if row.input_shapes == [(1, 768), (64,)]]
    assert [row.parameters for row in same_shape] == [{"head_dim": 128}, {"head_dim": 256}]


@pytest.mark.parametrize(
    ("op", "count", "inputs", "outputs"),
    [
        (
            "chunk_gated_delta_rule",
            4 * 13,
            [(1, 4, 16, 128), (1, 4, 16, 128), (1, 4, 48, 128), (1, 4, 48), (1, 4, 48)],
            [(1, 4, 48, 128), (1, 48, 128, 128)],
        ),
        (
            "recurrent_gated_delta_rule",
            4 * 8,
            [*[(4, 1, 16, 128)] * 2, (4, 1, 48, 128), *[(4, 1, 48)] * 2, (4, 48, 128, 128)],
            [(4, 1, 48, 128), (4, 48, 128, 128)],
        ),
        ("causal_conv1d", 4 * 13, [(1, 4, 10240), (10240, 4)], [(1, 4, 10240)]),
        (
            "causal_conv1d_update",
            4 * 8,
            [(4, 1, 10240), (4, 3, 10240), (10240, 4)],
            [(4, 1, 10240), (4, 3, 10240)],
        ),
        ("gated_rmsnorm", 4 * 13, [(4, 48, 128), (4, 48, 128), (128,)], [(4, 48, 128)]),
    ],
)
def test_linear_attention_grids(op, count, inputs, outputs):
    rows = list(generate_rows(op, ["Qwen3.5-27B", "Qwen3-32B"]))
    assert (len(rows), rows[1].input_shapes, rows[1].output_shapes) == (count, inputs, outputs)


@pytest.mark.parametrize("op", GRIDS)
def test_rows_are_calls_that_the_op_takes(op):
    rows = [row for row in generate_rows(op) if 16 in row.input_shapes[0][:2]][::9]
    grid = GridFile()
    assert grid.add(rows) == len(rows) > 0
    for row, case in zip(rows, grid.cases.values(), strict=True):
        function, make_arguments = measure.prepare(case)
        arguments = jax.eval_shape(make_arguments, measure.NOISE)
        results = jax.tree.leaves(jax.eval_shape(function, *arguments))
        types = [{"bfloat16": "DT_BF16", "float32": "DT_FLOAT"}[x.dtype.name] for x in results]
        assert [x.shape for x in results] == row.output_shapes
        assert ";".join(types) == row.extra_values["Output Data Types"]


@pytest.mark.parametrize("name", ["qwen3_32b", "QWEN 3 32B", "qwen3.32b", "Qwen/Qwen3-32B"])
def test_spellings_of_a_name(name):
    assert list(rope_rows([name])) == list(rope_rows(name)) == list(rope_rows(["Qwen3-32B"]))


def test_none_is_every_model_and_an_empty_list_is_no_model():
    assert list(rope_rows(None)) == list(rope_rows(shapes.built_in_models()))
    assert list(rope_rows([])) == []


def test_a_checkpoint_here_comes_before_the_built_in_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen3-32B").mkdir()
    assert heads_per_gpu(["Qwen3-32B"])[0] == (64, 8)
    (tmp_path / "Qwen3-32B/config.json").write_text('{"num_attention_heads": 3, "head_dim": 8}')
    assert heads_per_gpu(["Qwen3-32B"]) == [(3, 3)]


def test_bad_arguments_raise_at_the_call(tmp_path):
    with pytest.raises(ValueError, match=r"'Qwen3-33B' is neither.*Did you mean Qwen3-32B"):
        rope_rows(["Qwen3-33B"])
    with pytest.raises(ValueError, match=r"has no config\.json"):
        rope_rows([tmp_path])
    with pytest.raises(TypeError, match="a name or a path, got 3"):
        rope_rows([3])
    with pytest.raises(ValueError, match=r"op must be one of .*got 'rope'"):
        generate_rows("rope")


def test_the_package_loads_no_terminal_library_and_the_command_no_extra():
    script = """
import sys, q7x2_jax
assert not {"typer", "rich"} & sys.modules.keys()
for extra in ("torch", "flax", "transformers", "matplotlib"):
    sys.modules[extra] = None
from q7x2_jax._command import app
for command in ("shapes Qwen3-32B", "estimate Qwen3.5-35B-A3B --tokens 64"):
    assert not app(command.split(), standalone_mode=False)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "1,10240;128" in result.stdout
    assert "Decode" in result.stdout


def test_the_manual_s_example_runs_and_it_names_every_model_and_op():
    text = (Path(__file__).parents[3] / "docs/shape-grids.md").read_text(encoding="utf-8")
    (example,), names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    exec(example, names)
    assert names["rows"]
    assert [name for name in (*shapes.built_in_models(), *GRIDS) if name not in text] == []

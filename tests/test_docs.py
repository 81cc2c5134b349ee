"""The manual's code runs as it stands, and its signatures, tables and links match the project."""

import inspect
import re
import shlex
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import typer
from typer.testing import CliRunner

import q7x2_jax
import torch_bridge
from pallas_kernels.runtime.card import H100
from q7x2_jax._command import app
from q7x2_jax._core.dispatch import choose
from q7x2_jax._core.primitive import Op
from tests.support import as_numpy
from tests.support.reference import OPS, plain_signature, reference

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
RUN_ELSEWHERE = {
    "docs/cost.md": "tests/equivalence/test_estimates.py",
    "docs/shape-grids.md": "tests/q7x2_jax/shapes/test_grids.py",
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def blocks(text, language):
    return [code for own, code in FENCE.findall(text) if own == language]


def rows(text):
    """The cells of the tables' rows that start with a name."""
    lines = [x for x in text.splitlines() if re.match(r"\| `\w+`", x)]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def named(text):
    return {name for first, *_ in rows(text) for name in re.findall(r"\w+", first)}


def section(page, title):
    return PAGES[page].split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_no_code_escapes_the_tests():
    for page, text in PAGES.items():
        assert {x for x, _ in FENCE.findall(text)} <= {"python", "sh", "json", "text"}, page
    for page, test in RUN_ELSEWHERE.items():
        assert page in (ROOT / test).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [x for x, text in PAGES.items() if blocks(text, "python") and x not in RUN_ELSEWHERE]
)
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for checkpoint in re.findall(r'from_pretrained\("(.*?)"', PAGES[page]):
        from tests.support.models import small_model

        small_model("qwen3_5").save_pretrained(checkpoint)  # A folder comes before the hub.
    names, results = {"__name__": "__main__"}, []
    # Dynamo still traces. Generating code would take longer than all the rest.
    with torch.compiler.set_stance(force_backend="eager"):
        for code in blocks(PAGES[page], "python"):
            exec(compile(code, page, "exec"), names)
            results += [
                as_numpy(x) for x in names.values() if isinstance(x, jax.Array | torch.Tensor)
            ]
    assert results and all(np.isfinite(x).all() for x in results)


@pytest.mark.parametrize(
    "script",
    [x for text in PAGES.values() for x in blocks(text, "sh") if x.startswith("q7x2 ")],
    ids=lambda script: script.split()[1],
)
def test_commands(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in script.splitlines():
        program, *words = shlex.split(line, comments=True)
        if program != "q7x2":
            subprocess.run(line, shell=True, check=True)
        elif words[0] == "calibrate":  # It needs a GPU to itself, so it is only parsed.
            typer.main.get_command(app).commands["calibrate"].make_context(words[0], words[1:])
        else:
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, result.output


def anchors(text):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_paths_and_make_targets(page):
    text = PAGES[page]
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), (path, anchor)
    folders = r"\.ci|benchmarks|docs|examples|notebooks|pallas_kernels|q7x2_jax|tests|torch_bridge"
    for path in re.findall(rf"[` ]((?:{folders})/[\w./-]*)", text):
        assert (ROOT / path).exists(), path
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    code = "".join(blocks(text, "sh"))
    assert {*re.findall(r"`make ([\w-]+)", text), *re.findall(r"\bmake (\S+)", code)} <= {*targets}


def test_the_readme_links_every_page_and_notebook():
    paths = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    links = re.findall(r"\]\((.*?)\)", PAGES["README.md"])
    assert {x.relative_to(ROOT).as_posix() for x in paths} <= set(links)


def test_the_reference_is_current():
    assert PAGES["docs/reference.md"] == reference(), "run `make reference`"


@pytest.mark.parametrize(
    "name", sorted(OPS.keys() - {"recurrent_gated_delta_rule", "parametric_attention_pool"})
)
def test_the_reference_has_every_argument(name):
    """The two ops that are left out refer to another op's."""
    arguments = inspect.signature(OPS[name]).parameters.keys() - {"implementation"}
    assert named(section("docs/reference.md", f"`{name}`")) == arguments


@pytest.mark.parametrize("name", sorted(OPS.keys() - {"rope_cache"}))
def test_torch_has_the_same_signature(name):
    assert plain_signature(getattr(torch_bridge, name)) == plain_signature(OPS[name])


def test_the_flax_layers_options():
    options = inspect.signature(q7x2_jax.nn.GatedDeltaNet.__init__).parameters
    assert named(section("docs/flax.md", "Options")) == options.keys() - {"self"}


def test_the_models_options():
    options = inspect.signature(q7x2_jax.models.CausalLM.__init__).parameters
    assert named(section("docs/model.md", "Options")) == options.keys() - {"self"}


def test_the_tensorcast_signatures():
    (code,) = blocks(PAGES["docs/torch-layers.md"], "text")
    signatures = re.findall(r"(linear_attn_\w+)\((.*?)\)", code, re.DOTALL)
    assert len(signatures) == 7
    for name, arguments in signatures:
        schema = getattr(torch.ops.q7x2, name).default._schema
        assert re.findall(r"\w+", arguments) == [x.name for x in schema.arguments]


def shapes_of_calls(n):
    """The shapes of each op's arrays, with n for the size that the table may limit."""
    rule = {"q": (1, 1, 1, n), "k": (1, 1, 1, n), "v": (1, 1, 1, n)}
    rule |= {"g": (1, 1, 1), "beta": (1, 1, 1)}
    conv, ragged = {"x": (1, 1, n), "weight": (n, 4)}, {"x": (1, n), "query": (n,), "lengths": (1,)}
    gates = {"b": (1, 1, n), "a": (1, 1, n), "a_log": (n,), "dt_bias": (n,)}
    return {
        "chunk_gated_delta_rule": rule,
        "recurrent_gated_delta_rule": rule,
        "causal_conv1d": conv,
        "causal_conv1d_update": conv | {"state": (1, 3, n)},
        "fused_gdn_gating": gates | {"q": rule["q"], "k": rule["k"]},
        "gated_rmsnorm": {"x": (1, n), "z": (1, n)},
        "apply_padding_mask": {"hidden_states": (1, 1, n), "attention_mask": (1, 1)},
        "split_qkv_rmsnorm_rope": {"qkv": (1, 3 * n), "cos_sin_cache": (1, 2), "positions": (1,)},
        "parametric_attention": ragged,
        "parametric_attention_pool": ragged,
        "patch_embed": {"x": (1, 1, n, 1), "weight": (1, 1, 1, 1)},
    }


@pytest.fixture
def serves(monkeypatch):
    """Whether an H100 would take a call. The choice is moved from the lowering to the trace."""
    bind = Op.__call__

    def choose_first(op, *inputs, implementation, **options):
        choose(op.name, op.implementations, implementation, H100, inputs, options)
        return bind(op, *inputs, implementation=implementation, **options)

    def serves(name, implementation, dtype="bfloat16", n=128):
        integers = "attention_mask", "lengths", "positions"
        arrays = {
            key: jax.ShapeDtypeStruct(shape, "int32" if key in integers else dtype)
            for key, shape in shapes_of_calls(n)[name].items()
        }
        heads = {"num_q_heads": 1, "num_kv_heads": 1} if "qkv" in arrays else {}
        try:
            jax.eval_shape(partial(OPS[name], **heads, implementation=implementation), **arrays)
        except ValueError as error:
            assert "cannot run with" in str(error)
            return False
        return True

    monkeypatch.setattr(Op, "__call__", choose_first)
    return serves


@pytest.mark.parametrize(
    "name", [x for x, op in OPS.items() if "implementation" in inspect.signature(op).parameters]
)
def test_the_table_of_implementations(name, serves):
    table = {first: rest for first, *rest in rows(section("docs/ops.md", "Implementations"))}
    *cells, limit = table[f"`{name}`"]
    dtypes = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
    for implementation, cell in zip(("mosaic", "triton", "xla"), cells, strict=True):
        assert cell == ", ".join(x for x in dtypes if serves(name, implementation, dtypes[x]))
    assert not any(serves(name, "mosaic", n=n) for n in (64, 256))
    largest = int(limit.partition(":")[2].replace(",", "") or 2**20)
    assert serves(name, "triton", n=largest)
    assert serves(name, "triton", n=largest + 1) == (not limit)
    assert serves(name, "xla", n=largest + 1)

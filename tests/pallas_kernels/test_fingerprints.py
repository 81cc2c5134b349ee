"""Every kernel has a fingerprint, which follows its code and is recorded only if it passed."""

import ast
import operator
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from pallas_kernels.common.tiles import Span, load, store
from pallas_kernels.runtime.launch import Output, launch
from pallas_kernels.runtime.lowering.writer import Writer
from tests.fingerprints import record
from tests.fingerprints.calls import Call, calls, f32
from tests.fingerprints.lowering import Trace, fingerprint

ROOT = Path(__file__).parents[2]


def test_every_launch_has_a_sample_call():
    reached = set().union(*(Trace(call).frames for call in calls().values()))
    sites = [
        (str(path), node.lineno)
        for path in (ROOT / "pallas_kernels").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "launch"
    ]
    assert len(sites) > 40
    assert not set(sites) - reached, "add a call that reaches it to tests/fingerprints/calls.py"


def test_the_sample_calls_name_tests_that_exist():
    assert not [x for call in calls().values() for x in call.tests if not (ROOT / x).is_file()]


def triton_kernel(combine):
    def kernel(x, y, out):
        store(out, Span(0, 64), value=combine(load(x, Span(0, 64)), load(y, Span(0, 64))))

    return kernel


def mosaic_kernel(combine):
    from pallas_kernels.mosaic.moves import Window

    def kernel(x, y, out):
        x, y, out = (Window(ref, (0,), (0,)) for ref in (x, y, out))
        out.write(combine(x.read(), y.read()))

    return kernel


def fingerprints(make=triton_kernel, combine=operator.add, name="kernel", order=1, **settings):
    """Those of a small kernel, and of its wiring."""
    kernel = make(combine)
    kernel.__name__ = name
    settings = {"programs": 1, "mosaic": make is mosaic_kernel} | settings

    def function(x, y):
        return launch(kernel, *(x, y)[::order], Output.like(x), **settings)[-1]

    trace = Trace(Call(function, {"x": f32(64), "y": f32(64)}, []))
    return *map(fingerprint, trace.variants), trace.wiring


@pytest.mark.parametrize("make", [triton_kernel, mosaic_kernel])
def test_a_fingerprint_follows_the_code_and_not_its_name_or_place(make):
    first = fingerprints(make)
    assert fingerprints(make, lambda a, b: a + b, name="another") == first
    assert fingerprints(make, operator.sub)[0] != first[0]
    assert fingerprints(make, warps=8)[0] != first[0]


def test_it_follows_the_triton_lowering(monkeypatch):
    first, same = fingerprints(), Writer.same
    monkeypatch.setattr(
        Writer, "same", lambda self, op, *xs: same(self, op.replace("addf", "subf"), *xs)
    )
    assert fingerprints()[0] != first[0]


@pytest.mark.parametrize("change", [{"programs": 2}, {"order": -1}])
def test_the_wiring_follows_the_grid_and_the_arrays(change):
    (kernel, wiring), changed = fingerprints(), fingerprints(**change)
    assert changed[0] == kernel and changed[1] != wiring


STAND_INS = {
    "support.py": "import os; HAS_HOPPER = os.environ['CARD'] == 'H100'",
    "fingerprints/__main__.py": "import json; print(json.dumps({x: [['tests/test_passes.py', "
    "f'tests/test_{x}.py'], [f'new-{x}']] for x in 'passes fails skips some one absent'.split()}))",
    "test_passes.py": "import pytest\ndef test_a(): pass\n@pytest.mark.large\ndef test_b(): 1 / 0",
    "test_fails.py": "def test_a(): pass\ndef test_b(): 1 / 0",
    "test_skips.py": "import pytest\ndef test_a(): pytest.skip()",
    "test_some.py": "def test_a(): pass\ndef test_left_out(): pass",
    "test_one.py": "def test_a(): pass\ndef test_b(): pass",
}


@pytest.mark.parametrize(("card", "workers"), [("H100", 0), ("H100", 1), ("none", 0)])
def test_only_calls_whose_tests_all_passed_on_a_gpu_are_recorded(tmp_path, card, workers):
    folder = shutil.copytree(record.VERIFIED.parent, tmp_path / "tests/fingerprints")
    for name, text in STAND_INS.items():
        (tmp_path / "tests" / name).write_text(text)
    (path := folder / record.VERIFIED.name).write_text("fails: old\njax: 0\nremoved: old\n")
    wanted = record.read(path)
    if card == "H100":
        wanted = {"fails": ["old"], "jax": [jax.__version__], "passes": ["new-passes"]}
    tests = [f"tests/test_{x}.py" for x in ("passes", "fails", "skips", "some")]
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "tests.fingerprints.plugin"]
    command += [
        f"-n{workers}",
        "-m",
        "not large",
        "-k",
        "not left_out",
        "tests/test_one.py::test_a",
    ]
    environment = {"CARD": card, "PYTHONPATH": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        command + tests, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    assert record.read(path) == wanted, done.stdout + done.stderr
    assert ("only on an H100" in done.stderr) == (card == "none")


def test_the_mosaic_cases_alone_verify_only_mosaic_calls(tmp_path):
    folder = shutil.copytree(record.VERIFIED.parent, tmp_path / "tests/fingerprints")
    entries = {x: [["tests/test_both.py"], [f"new-{x}"]] for x in ("mosaic", "triton")}
    for name, text in {
        "support.py": "HAS_HOPPER = True",
        "fingerprints/__main__.py": f"import json; print(json.dumps({entries}))",
        "test_both.py": "import pytest\n@pytest.mark.parametrize('how', ['mosaic', 'triton'])\n"
        "def test_a(how): assert how == 'mosaic'",
    }.items():
        (tmp_path / "tests" / name).write_text(text)
    (path := folder / record.VERIFIED.name).write_text("jax: 0\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.fingerprints.plugin", "--mosaic"]
    environment = {"PYTHONPATH": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True)
    assert record.read(path) == {"jax": [jax.__version__], "mosaic": ["new-mosaic"]}

"""What a wheel holds, and what is said of the dependencies. `make install-test` installs one."""

import importlib
import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from itertools import chain
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import q7x2_jax
import torch_bridge
from pallas_kernels.runtime.card import Card
from q7x2_jax._core import extras as _extras
from q7x2_jax._core.dispatch import Passes, choose
from torch_bridge._direct import driver, triton_compiler

ROOT = Path(__file__).parents[1]
PACKAGES = ["pallas_kernels", "q7x2_jax", "torch_bridge"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(tmp_path):
    pytest.importorskip("setuptools", "77")
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    for name in (*PACKAGES, "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = [x for name in PACKAGES for x in (tmp_path / name).rglob("*") if x.is_file()]
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

    info = f"q7x2-{PROJECT['version']}.dist-info/"
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        names = {name for name in wheel.namelist() if not name.startswith(info)}
        assert names == {x.relative_to(tmp_path).as_posix() for x in files}
        assert {f"{name}/py.typed" for name in PACKAGES} <= names
        assert message_from_bytes(wheel.read(info + "METADATA"))["License-Expression"]
        assert b"Apache License" in wheel.read(info + "licenses/LICENSE")
        assert b"q7x2 = q7x2_jax._command:main" in wheel.read(info + "entry_points.txt")


def test_ci_pins_the_lower_bounds():
    declared = map(Requirement, [*PROJECT["dependencies"], *_extras.REQUIREMENTS.values()])
    wanted = {
        x.name + str(x.specifier).replace(">=", "==")
        for x in declared
        if x.specifier and x.name != "torch"
    }
    lines = (ROOT / ".ci/lowest.txt").read_text().splitlines()
    assert {x for x in lines if not x.startswith("#")} == wanted


def test_errors_name_the_requirements_of_the_extras():
    declared = {x.partition(";")[0] for own in EXTRAS.values() for x in own}
    imported = {x for name in EXTRAS.keys() - {"dev", "notebooks"} for x in EXTRAS[name]}
    named = {*_extras.REQUIREMENTS.values(), *chain(*_extras.CONSTRAINTS.values())}
    assert {x for x in imported if not x.startswith("q7x2")} <= named
    # torch's CUDA build brings the bindings, in the version that it needs.
    assert named - declared == {"cuda-bindings"}


def compile_triton():
    triton_compiler.compile_ir("", name="none", capability=90, warps=1, stages=1)


@pytest.mark.parametrize(
    ("module", "requirement", "use"),
    [
        ("flax", "flax>=", lambda: importlib.import_module("q7x2_jax.nn")),
        ("torch", "torch>=", lambda: importlib.reload(torch_bridge)),
        ("matplotlib", "matplotlib>=", lambda: q7x2_jax.cost.Report((), "card", "").plot()),
        (
            "transformers",
            "transformers>=",
            lambda: torch_bridge.patch_transformers(torch.nn.GELU()),
        ),
        ("triton", "triton>=", compile_triton),
        ("cuda", "cuda-bindings", driver._cuda.__wrapped__),
    ],
)
def test_a_missing_package_is_named_with_its_command(monkeypatch, module, requirement, use):
    importers = ("q7x2_jax.nn", "torch_bridge._transformers.")
    for name in [x for x in sys.modules if x.startswith((*importers, f"{module}."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(torch_bridge._transformers, "layers", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f'Install it with: pip install "{requirement}'):
        use()


def test_a_missing_cuda_plugin_is_named_with_its_command():
    card = Card(90, 132, has_mosaic=False)
    with pytest.raises(ValueError, match=r'pip install "jax\[cuda13\]>='):
        choose("op", {"mosaic": Passes(print)}, "mosaic", card, (), {})


def test_an_xla_without_triton_is_named():
    passes, card = dict.fromkeys(["triton", "xla"], Passes(print)), Card(90, 132, has_triton=False)
    with pytest.warns(q7x2_jax.FallbackWarning, match="does not compile Triton kernels"):
        assert choose("op", passes, None, card, (), {}) == "xla"


def test_a_flax_that_does_not_fit_jax_is_named_with_its_command():
    advice = 'does not import with JAX .* pip install "flax>=.*" "jax<0.12.2" --upgrade'
    with pytest.raises(ImportError, match=advice), _extras.needs("flax", "it"):
        from jax.tree_util import a_former_name  # noqa: F401


def test_a_package_that_is_too_old_is_named_with_its_command():
    with pytest.raises(ImportError, match='pip install "torch>='), _extras.needs("torch", "it"):
        from torch import a_later_addition  # noqa: F401


def test_another_failed_import_is_left_as_it_is():
    with pytest.raises(ImportError, match=r"^No module named"), _extras.needs("torch", "it"):
        import torch_needs_this  # noqa: F401

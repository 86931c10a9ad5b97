"""Installs the committed project outside the checkout, beside packages that are already there."""

import json
import sys

import pytest

from tests.commands import ROOT, layered_environment, output_of


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder whose environment sees this one's packages, and has hpu_tp from a git URL. pip builds it a wheel."""
    home = tmp_path_factory.mktemp("home")
    layered_environment(home / "venv")
    install = ["-m", "pip", "install", "--no-compile", "--report", "report.json"]
    output_of(home / "venv/bin/python", *install, f"hpu-tp[demo] @ git+file://localhost{ROOT.as_posix()}", cwd=home)
    return home


def test_installing_changes_no_other_package_and_shadows_no_bridge(home):
    installed = json.loads((home / "report.json").read_text())["install"]
    assert [package["metadata"]["name"] for package in installed] == ["hpu-tp"]
    [packages] = home.glob("venv/lib/*/site-packages")
    assert (packages / "hpu_tp/py.typed").exists()
    assert not list(packages.glob("habana*"))


def test_every_module_of_the_wheel_imports_without_the_checkout(home):
    program = """
import importlib, pathlib, sys, hpu_tp.emulator
sys.path.insert(0, str(hpu_tp.emulator.FACE))
import habana_frameworks.torch
package = pathlib.Path(hpu_tp.__file__).parent
for path in package.rglob("*.py"):
    root = hpu_tp.emulator.FACE if hpu_tp.emulator.FACE in path.parents else package.parent
    if path.stem != "__main__":
        importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
print(package)
"""
    assert output_of(home / "venv/bin/python", "-c", program, cwd=home).startswith(str(home))


def test_the_installed_demo_runs(home):
    output_of(home / "venv/bin/hpu-tp", "demo", "--layers", "2", "--json", "demo.json", cwd=home)
    variants = json.loads((home / "demo.json").read_text())["variants"]
    assert variants["fork"]["collectives_per_step"] == 4 * 2 + 2
    assert variants["auto_adaptive"]["max_abs_error"] < 1e-4


def test_the_serving_path_loads_nothing_beyond_torch_and_msgspec(tmp_path):
    program = """
import os, sys, torch, msgspec
before, variables = set(sys.modules), dict(os.environ)
import hpu_tp
for name in hpu_tp.__all__: getattr(hpu_tp, name)
assert variables == os.environ
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print(*(name for name in sys.modules if name.startswith(("hpu_tp.emulator", "hpu_tp.checks"))))
"""
    assert set(output_of(sys.executable, "-c", program, cwd=tmp_path).split()) - {"torch"} == {"hpu_tp"}

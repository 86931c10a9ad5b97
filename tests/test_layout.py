"""What import-linter's layers leave unsaid."""

import ast
import graphlib
import sys

import grimp
import torch

import hpu_tp
from hpu_tp import kinds
from tests.commands import ROOT
from tests.ranks import run_on_ranks

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "hpu_tp").rglob("*.py")}


def test_no_import_is_part_of_a_cycle():
    """Imports within functions and for type checking count too."""
    graph = grimp.build_graph("hpu_tp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # It raises CycleError.


def test_no_import_hides_from_the_linter():
    assert "ignore" not in (ROOT / "pyproject.toml").read_text().partition("[tool.importlinter]")[2]
    by_name = {
        str(path.relative_to(ROOT))
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__"))
        if "hpu_tp" in ast.unparse(node)
    }
    assert by_name == {"hpu_tp/__init__.py"}  # The public names, which it also imports for type checking.


def test_no_kind_of_collective_is_compared_with_a_bare_string():
    """The emulator shares no code with the rest."""
    bare = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path, tree in SOURCES.items()
        if "emulator" not in path.relative_to(ROOT).parts
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and "kind" in ast.unparse(node)
        if any(isinstance(part, ast.Constant) and part.value in kinds.KINDS for part in ast.walk(node))
    ]
    assert bare == []


def modules_after_a_safe_step():
    comm, model = hpu_tp.Communicator(), torch.nn.Identity()
    model.forward = lambda x: comm.all_gather(comm.all_reduce(comm.all_reduce_(x + 1)))
    torch.hpu.wrap_in_hpu_graph(hpu_tp.optimize(model))
    assert model(torch.ones(1).to("hpu")).tolist() == [8, 8]
    return {name.removeprefix("hpu_tp.") for name in sys.modules if name.startswith("hpu_tp.")}


def test_a_safe_communicator_imports_no_code_for_tracing_scheduling_or_trials():
    for modules in run_on_ranks(modules_after_a_safe_step):
        assert not {
            name
            for name in modules
            if name.startswith(("collectives.scheduling", "analysis.rules", "replay", "watchdog"))
        }
        assert not modules & {"plans.trial", "plans.trial_gate", "collectives.corruption"}
        # One starts a recording if HPU_TP_TRACE is set, and the other passes notes to it.
        assert {name for name in modules if name.startswith("tracing.")} <= {"tracing.autoload", "tracing.notes"}

"""Copies vllm-gaudi, and edits the copy as a fleet's patches might, without changing any value.

Usage: python -m tools.runner.edited_copy VLLM_GAUDI_FOLDER NEW_FOLDER
"""

import ast
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_EDITED = (
    "models/minimax_m2.py",
    "ops/hpu_*.py",
    "extension/ops.py",
    "distributed/device_communicators/*.py",
    "v1/worker/*.py",
    "v1/core/sched/*.py",
)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ADDED_STATEMENT = "a_new_local = abs(0)"
_WRAPPER = """
def wrapped_by_a_patch(function):
    import functools

    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    # A patch would write each wrapper out, so Dynamo would not find one code object in all of them.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"around_{function.__name__}")
    return functools.wraps(function)(wrapper)
"""


def make_edited_copy(checkout: Path, copy: Path) -> None:
    """In the model, its ops, the runner and its input batch, each function gets all three kinds of edit."""
    shutil.copytree(checkout, copy, ignore=shutil.ignore_patterns("__pycache__", ".git", "docs", "tests"))
    for pattern in _EDITED:
        for file in (copy / "vllm_gaudi").glob(pattern):
            file.write_text(edited(file.read_text()))


def edited(source: str) -> str:
    module = ast.parse(source)
    for function in _functions(module):
        _rename_locals(function)
        function.body.insert(_after_preamble(function), ast.parse(_ADDED_STATEMENT).body[0])
        if not function.name.startswith("__"):
            function.decorator_list.append(ast.Name("wrapped_by_a_patch", ast.Load()))
    module.body.insert(_after_preamble(module), ast.parse(_WRAPPER).body[0])
    return ast.unparse(module) + "\n"


def _functions(owner: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef]:
    for node in owner.body:
        if isinstance(node, ast.FunctionDef):
            yield node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node)


def _after_preamble(owner: ast.Module | ast.FunctionDef) -> int:
    """A docstring and imports from __future__ must stay first."""
    futures = sum(isinstance(node, ast.ImportFrom) and node.module == "__future__" for node in owner.body)
    return futures + (ast.get_docstring(owner) is not None)


def _rename_locals(function: ast.FunctionDef) -> None:
    names = {name for statement in function.body for name in _assigned(statement)}
    for node in ast.walk(function):
        if isinstance(node, ast.ClassDef) or (isinstance(node, ast.Name) and node.id == "locals"):
            return
        # Leave any name that is also bound in another way.
        if isinstance(node, ast.Global | ast.Nonlocal):
            names -= set(node.names)
        elif isinstance(node, ast.alias):
            names.discard(node.asname or node.name)
        elif isinstance(node, ast.arg):
            names.discard(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.ExceptHandler | ast.MatchAs):
            names.discard(node.name or "")
    for statement in function.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in names:
                node.id += "_renamed"


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    make_edited_copy(Path(sys.argv[1]), Path(sys.argv[2]))

"""Flags that a script sets below the import that loads the bridge. The script is read, not run."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpu_tp.checks.doctor.flags import COLLECTIVES, MODE, is_on
from hpu_tp.checks.doctor.loading import LoadedBridge
from hpu_tp.checks.doctor.remark import Remark
from hpu_tp.errors import InputError

_READ_AT_IMPORT = (MODE, COLLECTIVES, "PT_HPU_ENABLE_CACHE_METRICS")
_MAX_SCRIPT_BYTES = 2**21


def late_flags(script: Path, env: Mapping[str, str], loaded: LoadedBridge) -> Iterator[Remark]:
    tree = _parse(script)
    loaders = {"habana_frameworks", "vllm_gaudi", "vllm_hpu_extension"}
    if loaded.loaded_by_torch:
        loaders |= {"torch", "transformers", "vllm"}
    imports = [(line, name) for line, name in _imports(tree) if name.partition(".")[0] in loaders]
    if not imports:
        return
    import_line, module = min(imports)
    at_import = dict(env)
    for line, name, value in sorted(_flag_writes(tree), key=lambda write: write[0]):
        if line < import_line:
            at_import[name] = value or "1"
        elif name not in at_import or (value and is_on({name: value}, name) != is_on(at_import, name)):
            reason = (
                f"{script}:{line} sets {name}, but the import of {module} on line {import_line} has already read it."
            )
            yield Remark("problem", "flag-too-late", reason, f"Move it above line {import_line}, or export it.")


def _parse(script: Path) -> ast.Module:
    try:
        with script.open("rb") as file:
            source = file.read(_MAX_SCRIPT_BYTES + 1)
        if len(source) > _MAX_SCRIPT_BYTES:
            raise ValueError("it is larger than 2 MiB")
        return ast.parse(source, str(script))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"cannot read the script {str(script)!r} ({error}): give a valid Python file") from None


def _imports(node: ast.AST) -> Iterator[tuple[int, str]]:
    """Those outside functions: the others run at a time that their line does not tell."""
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.lineno, node.module
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _flag_writes(tree: ast.Module) -> Iterator[tuple[int, str, str | None]]:
    """Line, flag and value. The value is None where it is computed, or only a default."""
    for node in ast.walk(tree):
        pairs: list[tuple[ast.expr | None, ast.expr | None]] = []
        match node:
            case ast.Assign(targets=[ast.Subscript(value=owner, slice=key)], value=value) if _is_environ(owner):
                pairs = [(key, value)]
            case ast.Call(func=ast.Attribute(value=owner, attr="setdefault"), args=[key, _]) if _is_environ(owner):
                pairs = [(key, None)]
            case ast.Call(func=ast.Attribute(value=owner, attr="update"), args=args) if _is_environ(owner):
                pairs = [(ast.Constant(keyword.arg), keyword.value) for keyword in node.keywords]
                pairs += [
                    p for arg in args if isinstance(arg, ast.Dict) for p in zip(arg.keys, arg.values, strict=True)
                ]
            case ast.Call(func=ast.Attribute(attr="enable_lazy_collectives") | ast.Name(id="enable_lazy_collectives")):
                pairs = [(ast.Constant(name), None) for name in (MODE, COLLECTIVES)]
            case _:
                continue
        for flag, given in pairs:
            if isinstance(flag, ast.Constant) and flag.value in _READ_AT_IMPORT:
                yield node.lineno, str(flag.value), str(given.value) if isinstance(given, ast.Constant) else None


def _is_environ(node: ast.expr) -> bool:
    return getattr(node, "attr", getattr(node, "id", None)) == "environ"

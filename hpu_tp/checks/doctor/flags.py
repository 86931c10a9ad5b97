"""Flags that Intel's bridge cannot parse, that conflict, that cost speed, or that come too late."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hpu_tp.bridge import State
from hpu_tp.checks.doctor.loaded_bridge import LoadedBridge
from hpu_tp.checks.doctor.remarks import Remark
from hpu_tp.errors import InputError
from hpu_tp.settings import Settings

_MODE = "PT_HPU_LAZY_MODE"
_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
_SFG = "PT_HPU_ENABLE_SFG"
_READ_AT_IMPORT = (_MODE, _COLLECTIVES, "PT_HPU_ENABLE_CACHE_METRICS")
_MAX_SCRIPT_BYTES = 2**21

# Names and types are those of the bridge's scripts/env_flags.yaml.
_WRONG_RESULTS = {
    "PT_HPU_EMULATE_DISTRIBUTED": "the bridge only pretends to communicate",
    "PT_COMPILE_ONLY_MODE": "the bridge compiles graphs without running them",
}
_OP_LIMITS = ("PT_HPU_MAX_COMPOUND_OP_SIZE", "PT_HPU_MAX_ACCUM_SIZE")
_INTEGERS = (*_OP_LIMITS, "PT_HPU_LAZY_ACC_PAR_MODE", "PT_HPU_LAZY_ACC_VIEW_OPS_MODE")
_BOOLEANS = (
    *_WRONG_RESULTS,
    _COLLECTIVES,
    _SFG,
    "PT_HPU_ENABLE_CACHE_METRICS",
    "PT_HPU_ENABLE_SYNAPSE_OUTPUT_PERMUTE",
    "PT_HPU_ENABLE_EXECUTION_THREAD",
    "PT_HPU_ENABLE_STAGE_SUBMISSION",
    "PT_HPU_DISABLE_ASYNC_COLLECTIVE",
    "PT_HPU_USE_PT_STORE_SYNC",
    "PT_ENABLE_HABANA_STREAMASYNC",
    "PT_ENABLE_INT64_SUPPORT",
)
_FORMS = {
    _MODE: ("[01]", "0 or 1"),  # The bridge parses it in three ways, which agree only on these.
    **dict.fromkeys(_BOOLEANS, ("1|0|true|false|", "1, 0, true or false")),
    **dict.fromkeys(_INTEGERS, ("[0-9]*|0x[0-9a-f]+", "a whole number")),
}


class _Costly(NamedTuple):
    name: str
    values: str
    """A pattern for the values that its reader takes as the costly choice."""
    states: Collection[State]
    rule: str
    effect: str
    unless: str = ""


_LAZY, _COMPILE, _ANY = (State.LAZY, State.LAZY_COLLECTIVES), (State.EAGER,), tuple(State)
_ON, _NOT_ON = "1|true", "(?!(1|true)\\Z).*"
_BREAKS = "makes the bridge break the graph by itself, which adds launches"
_COSTLY = (
    *(
        _Costly(name, ".+", _LAZY, "extra-breaks", _BREAKS, ", unless it is there to save memory")
        for name in _OP_LIMITS
    ),
    _Costly(
        "PT_HPU_USE_PT_STORE_SYNC",
        _ON,
        _ANY,
        "host-barriers",
        "puts a host barrier before collectives",
        ", unless it is there to cure device timeouts",
    ),
    _Costly(
        "PT_HPU_ENABLE_ALLREDUCE_GRAPH_SPLIT",
        "0|off|no?|f|false",
        _COMPILE,
        "no-graph-split",
        "saves no launch, and a Gaudi 2 user has reported corrupt batched output with it",
    ),
    _Costly(
        "VLLM_HPU_FORCE_CHANNEL_FP8",
        _NOT_ON,
        _ANY,
        "block-fp8",
        "makes each block-FP8 linear layer dequantize its weight at each call",
        ", unless you need the block scales",
    ),
    _Costly(
        "HPU_FUSED_MOE", r"(?!1\Z).*", _COMPILE, "extra-breaks", "adds eager calls or graph breaks to each MoE layer"
    ),
    _Costly(
        "VLLM_ROW_PARALLEL_CHUNKS",
        r"\s*0*([2-9]|[1-9][0-9]+)\s*",
        _COMPILE,
        "extra-breaks",
        "breaks the compiled graph in each row-parallel layer that it cuts into chunks",
        ", unless you have measured a gain",
    ),
    _Costly(
        "VLLM_FULL_WARMUP",
        rf"\s*({_ON})\s*",
        _COMPILE,
        "full-warmup",
        "stops the server at any shape that warm-up missed, and can slow a model with many experts on a rank",
    ),
)


def _is_on(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() in ("1", "true")


def unreadable_flags(env: Mapping[str, str]) -> Iterator[Remark]:
    for name, (form, valid) in _FORMS.items():
        if name in env and not re.fullmatch(form, env[name], re.IGNORECASE):
            reason = f"{name}={env[name]!r} is not a value that the bridge can read."
            yield Remark("problem", "unreadable-flag", reason, f"Set it to {valid}, with no spaces or line ends.")


def conflicting_flags(
    env: Mapping[str, str], state: State, settings: Settings, *, under_vllm_gaudi: bool
) -> Iterator[Remark]:
    # Intel's Docker server exports both flags whatever the mode, so only a mode that nobody chose is worth a word.
    if state is State.EAGER and _is_on(env, _COLLECTIVES) and _MODE not in env and not _is_on(env, _SFG):
        reason = f"{_COLLECTIVES} is on, but the bridge is in eager mode, which ignores it."
        yield Remark("note", "lazy-collectives-in-eager-mode", reason, f"For lazy mode, set {_MODE}=1.")
    if state is State.LAZY and not _is_on(env, _COLLECTIVES):
        reason = "Lazy collectives are off, so capturing an HPU graph aborts at its first collective."
        if set_later := under_vllm_gaudi and _COLLECTIVES not in env:
            reason += " vllm-gaudi turns them on, but in time only for workers that it spawns."
        harmless = set_later or env.get(_COLLECTIVES, "").lower() in ("0", "false")
        yield Remark("note" if harmless else "problem", "lazy-collectives-off", reason, f"export {_COLLECTIVES}=true")
    if (state is State.LAZY and _is_on(env, _COLLECTIVES)) or (state is State.EAGER and env.get(_MODE) == "1"):
        reason = (
            f"The bridge is {state.value}, not what {_MODE} and {_COLLECTIVES} ask for: it was loaded without them."
        )
        remedy = "Export them in the shell, and check what sitecustomize or a .pth file imports or sets."
        yield Remark("problem", "flag-too-late", reason, remedy)
    if _is_on(env, _SFG) and not _is_on(env, _COLLECTIVES):
        reason = f"{_SFG} needs {_COLLECTIVES}: without it the bridge aborts when it opens the device."
        yield Remark("problem", "sfg-without-lazy-collectives", reason, f"Set {_COLLECTIVES}=true, or unset {_SFG}.")
    for name, effect in _WRONG_RESULTS.items():
        if _is_on(env, name):
            yield Remark("problem", "wrong-results", f"With {name}, {effect}: results are garbage.", f"unset {name}")
    if settings.plan and settings.mode != "auto":
        reason = f"HPU_TP_PLAN is set, but HPU_TP_MODE={settings.mode} ignores it."
        yield Remark("problem", "plan-ignored", reason, "Unset HPU_TP_MODE to use the plan, or unset HPU_TP_PLAN.")


def slow_flags(env: Mapping[str, str], state: State) -> Iterator[Remark]:
    for flag in _COSTLY:
        value = env.get(flag.name)
        if state in flag.states and value is not None and re.fullmatch(flag.values, value, re.IGNORECASE | re.DOTALL):
            yield Remark("note", flag.rule, f"{flag.name}={value!r} {flag.effect}.", f"unset {flag.name}{flag.unless}")


def late_flags(script: Path, env: Mapping[str, str], loaded: LoadedBridge) -> Iterator[Remark]:
    """Flags that the script sets below the import that loads the bridge. The script is read, not run."""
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
        elif name not in at_import or (value and _is_on({name: value}, name) != _is_on(at_import, name)):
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
                pairs = [(ast.Constant(name), None) for name in (_MODE, _COLLECTIVES)]
            case _:
                continue
        for flag, given in pairs:
            if isinstance(flag, ast.Constant) and flag.value in _READ_AT_IMPORT:
                yield node.lineno, str(flag.value), str(given.value) if isinstance(given, ast.Constant) else None


def _is_environ(node: ast.expr) -> bool:
    return getattr(node, "attr", getattr(node, "id", None)) == "environ"

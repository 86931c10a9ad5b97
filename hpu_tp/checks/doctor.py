"""`hpu-tp doctor`: the effective mode and versions, and what is wrong with the flags, the plan and the installed vLLM.

It imports neither the bridge nor vLLM. Run as a process, this module loads the bridge, which a bad flag may abort.
"""

import ast
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from hpu_tp import bridge, emulator
from hpu_tp.bridge import State
from hpu_tp.errors import InputError
from hpu_tp.plans.fit import plan_misfit, plan_stack
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.settings import Settings, given_values
from hpu_tp.version import VERSION, installed_version, is_emulated

_PACKAGES = ("torch", "vllm", "vllm-gaudi", "vllm-hpu-extension")
_LOAD_SECONDS = 180
_FIRST_WITHOUT_THE_ALL_REDUCE = (0, 24)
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


class Remark(msgspec.Struct, frozen=True):
    severity: Literal["problem", "note"]
    rule: str
    reason: str
    remedy: str


class LoadedBridge(msgspec.Struct, frozen=True):
    state: State = State.ABSENT
    emulated: bool = False
    version: str | None = None
    loaded_by_torch: bool = False
    """Whether `import torch` alone loads the bridge."""
    error: str | None = None
    """Why the bridge did not load."""


class Checkup(msgspec.Struct, frozen=True):
    ok: bool
    settings: Settings
    bridge: LoadedBridge
    versions: dict[str, str | None]
    flags: dict[str, str]
    findings: list[Remark]


def examine(*, emulate: bool, script: Path | None = None, environ: Mapping[str, str] = os.environ) -> Checkup:
    settings = Settings.from_env(environ)
    env = emulator.environment(environ) if emulate else dict(environ)
    loaded = load_bridge(env)
    findings = [
        *unreadable_flags(env),
        *_bridge_findings(loaded),
        *conflicting_flags(env, loaded.state, settings, under_vllm_gaudi=bool(_gaudi_plugins())),
        *slow_flags(env, loaded.state),
        # The emulator's defaults would hide a flag that comes too late on a Gaudi.
        *(late_flags(script, environ, loaded) if script else ()),
        *plan_findings(env, loaded, settings),
        *vllm_findings(env, settings),
    ]
    versions = {
        "hpu-tp": VERSION,
        "python": platform.python_version(),
        "habana-torch-plugin": loaded.version or installed_version("habana-torch-plugin"),
        **{name: installed_version(name) for name in _PACKAGES},
    }
    flags = {
        name: value if value.isprintable() else repr(value)
        for name, value in sorted(env.items())
        if name.startswith(("PT_HPU_", "PT_ENABLE_", "VLLM_PLUGINS"))
    }
    findings.sort(key=lambda finding: finding.severity != "problem")
    return Checkup(all(finding.severity == "note" for finding in findings), settings, loaded, versions, flags, findings)


def load_bridge(env: Mapping[str, str]) -> LoadedBridge:
    """The bridge as a process started with `env` gets it."""
    with tempfile.TemporaryFile() as answer:  # The bridge prints to standard output.
        command = [sys.executable, "-m", __name__, str(answer.fileno())]
        try:
            process = subprocess.run(
                command, env=env, capture_output=True, timeout=_LOAD_SECONDS, pass_fds=[answer.fileno()]
            )
        except subprocess.TimeoutExpired:
            return LoadedBridge(error=f"the import did not finish in {_LOAD_SECONDS} s")
        answer.seek(0)
        if data := answer.read():
            return msgspec.json.decode(data, type=LoadedBridge)
    last_words = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return LoadedBridge(error="".join(last_words) or f"the import ended with status {process.returncode}")


def _load() -> LoadedBridge:
    if not bridge.installed():
        return LoadedBridge()
    import torch  # noqa: F401

    loaded_by_torch = bridge.state() is not State.ABSENT
    bridge.load()
    return LoadedBridge(bridge.state(), is_emulated(bridge.version()), bridge.version(), loaded_by_torch)


def _bridge_findings(loaded: LoadedBridge) -> list[Remark]:
    if loaded.error:
        remedy = "Correct any flag named here. Otherwise use the torch of Intel's container, which lazy mode needs."
        return [Remark("problem", "bridge-broken", f"The bridge does not load: {loaded.error}", remedy)]
    if loaded.state is State.ABSENT:
        reason = "Intel's habana_frameworks is not installed, so programs run on gloo and have no breaks to manage."
        return [Remark("note", "no-bridge", reason, "Use Intel's Gaudi container, or pass --emulate.")]
    return []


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
        reason = f"{_COLLECTIVES} is on, but the bridge is in compile mode, which ignores it."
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


def plan_findings(env: Mapping[str, str], loaded: LoadedBridge, settings: Settings) -> Iterator[Remark]:
    if not settings.plan or settings.mode != "auto":
        return
    try:
        plan = load_plan(settings.plan)
    except InputError as error:
        yield Remark("problem", "plan-unreadable", f"No rank will start: {error}.", "Correct or unset HPU_TP_PLAN.")
        return
    if loaded.error:
        return
    actual = plan_stack(settings, env, loaded.version, loaded.state.value, plan.stack.world_size)
    if misfit := plan_misfit(plan, actual):
        reason = f"All ranks will fall back to mode safe, because the plan does not fit: {misfit}."
        remedy = "Run hpu-tp tune on this machine, with the variables that you serve with."
        yield Remark("problem", "plan-misfit", reason, remedy)
    else:
        removed = sum(site.verdict != "keep" for site in plan.sites.values())
        reason = f"The plan fits this bridge and these flags, and removes {removed} of {len(plan.sites)} breaks."
        model = " and ".join(plan.models) or "a program without hpu_tp.optimize"
        yield Remark("note", "plan-fits", reason, f"Use it with {model}, on {plan.stack.world_size} ranks.")


def vllm_findings(env: Mapping[str, str], settings: Settings) -> Iterator[Remark]:
    requested = bool({"mode", "plan"} & given_values(env).keys())
    needed = [*_gaudi_plugins(), *(["hpu_tp"] if requested else [])]
    # vLLM splits at commas and strips nothing. An empty value loads no plugin.
    allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else needed
    if dropped := [name for name in needed if name not in allowed]:
        complete = dict.fromkeys(filter(None, [*map(str.strip, allowed), *dropped]))
        reason = f"VLLM_PLUGINS={env['VLLM_PLUGINS']!r} is an allow-list, and leaves out {', '.join(dropped)}."
        yield Remark("problem", "plugin-dropped", reason, f"unset VLLM_PLUGINS, or set it to {','.join(complete)}")
    if (version := installed_version("vllm")) is None:
        return
    faults = dict(_minimax_faults(version))
    for rule, fault in faults.items():
        reason = f"With vLLM {version}, vllm-gaudi's MiniMax-M2 {fault}."
        if requested and "hpu_tp" in allowed:
            yield Remark("note", rule, reason, f"None: HPU_TP_MODE={settings.mode} corrects it.")
        else:
            yield Remark("problem", rule, reason, "Set HPU_TP_MODE to any mode, and let vLLM load hpu_tp's plugin.")
    if not faults and not requested:
        reason = "vLLM is installed, but hpu_tp's plugin does nothing until HPU_TP_MODE or HPU_TP_PLAN is set."
        yield Remark("note", "plugin-inactive", reason, "export HPU_TP_MODE=safe")


def _gaudi_plugins() -> list[str]:
    return [
        plugin.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for plugin in sorted(importlib.metadata.entry_points(group=group), key=lambda plugin: plugin.name)
        if plugin.module.partition(".")[0] == "vllm_gaudi"
    ]


def _minimax_faults(vllm_version: str) -> Iterator[tuple[str, str]]:
    model = _source("vllm_gaudi", "models/minimax_m2.py")
    experts = _source("vllm", "model_executor/layers/fused_moe/layer.py")
    release = tuple(map(int, re.findall(r"\d+", vllm_version)[:2]))
    wrong = "gives wrong results at TP>1"
    if b"FusedMoE.make_expert_params_mapping(" in model and b"\ndef FusedMoE(" in experts:
        yield "minimax-cannot-load", "cannot load its experts: it calls a method that vLLM has removed"
    if b"RMSNormTP.forward_qk(" in model and release >= _FIRST_WITHOUT_THE_ALL_REDUCE:
        yield "minimax-qk-norm", f"{wrong}: its q/k norm lacks an all-reduce, so each rank normalises by its own shard"
    if b"all_reduce(final_hidden_states)" in model and b"reduce_results=False" not in model:
        yield "minimax-moe-twice", f"{wrong}: it all-reduces the experts' output, which they have already reduced"


def _source(package: str, path: str) -> bytes:
    spec = importlib.util.find_spec(package)
    files = [Path(folder, path) for folder in (spec and spec.submodule_search_locations) or ()]
    return b"".join(file.read_bytes() for file in files if file.is_file())


if __name__ == "__main__":
    os.write(int(sys.argv[1]), msgspec.json.encode(_load()))

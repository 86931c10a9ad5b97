"""`hpu-tp doctor`: the effective mode and versions, and what is wrong with the flags, the host, the plan and vLLM.

It imports neither the bridge nor vLLM. Run as a process, this module loads the bridge, which a bad flag may abort.
"""

import ast
import importlib.metadata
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
from hpu_tp.checks import host
from hpu_tp.checks.vllm_engine import EngineChoice
from hpu_tp.checks.vllm_setup import VllmSetup, ask_vllm
from hpu_tp.errors import InputError
from hpu_tp.integrations.vllm.corrections.table import FAULTS, Fault
from hpu_tp.plans.fit import engine_misfit, plan_misfit, plan_stack
from hpu_tp.plans.plan_file import Plan, load_plan
from hpu_tp.settings import Settings, given_values
from hpu_tp.version import VERSION, installed_version, is_emulated

_PACKAGES = ("torch", "vllm", "vllm-gaudi", "vllm-hpu-extension")
_LOAD_SECONDS = 180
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
_PROFILERS = {
    "HABANA_PROFILE": r"(?!(0|profile_api_light)\Z).+",  # The bridge itself sets the second.
    "VLLM_PROFILER_ENABLED": f"{_ON}|full",
    "VLLM_HPU_LOG_STEP_GRAPH_COMPILATION": _ON,
    "VLLM_TORCH_PROFILER_DIR": ".+",
    "VLLM_PT_PROFILE": ".+",
    "VLLM_PROFILE_PROMPT": ".+",
    "VLLM_PROFILE_DECODE": ".+",
    "VLLM_PROFILE_STEPS": ".+",
    "HPU_TP_TRACE": ".+",
}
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
    *(
        _Costly(name, values, _ANY, "profiler-on", "has left a profiler on, which slows the host and skews timings")
        for name, values in _PROFILERS.items()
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
    plugin: str | None = None
    """What it does under vLLM, if that is installed."""
    corrections: tuple[Fault, ...] = ()
    """The faults of vllm-gaudi that it corrects, if that is installed."""


def examine(
    *,
    emulate: bool,
    script: Path | None = None,
    engine: EngineChoice | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Checkup:
    settings = Settings.from_env(environ)
    env = emulator.environment(environ) if emulate else dict(environ)
    loaded = load_bridge(env)
    setup = ask_vllm(engine, env) if engine and not loaded.error else None
    findings = [
        *unreadable_flags(env),
        *_bridge_findings(loaded),
        *conflicting_flags(env, loaded.state, settings, under_vllm_gaudi=bool(_gaudi_plugins())),
        *fatal_flags(env),
        *slow_flags(env, loaded.state),
        *host_findings(Path("/")),
        # The emulator's defaults would hide a flag that comes too late on a Gaudi.
        *(late_flags(script, environ, loaded) if script else ()),
        *plan_findings(env, loaded, settings, setup),
        *vllm_findings(env, setup),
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
    ok = all(finding.severity == "note" for finding in findings)
    plugin = None
    if versions["vllm"]:
        plugin = "inert" if _why_inert(env) else f"mode {settings.mode}"
    return Checkup(ok, settings, loaded, versions, flags, findings, plugin, FAULTS if _gaudi_plugins() else ())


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


def fatal_flags(env: Mapping[str, str]) -> Iterator[Remark]:
    if env.get("HCCL_PRIM_COLLECTIVE_MASK", "").strip() in ("2", "0x2"):
        reason = "HCCL_PRIM_COLLECTIVE_MASK=2 has killed every rank of a Gaudi 2 user's server."
        yield Remark("problem", "kills-ranks", reason, "unset HCCL_PRIM_COLLECTIVE_MASK")
    chunks, boundaries = (env.get(name, "") for name in ("VLLM_MOE_CHUNK", "VLLM_MOE_TOKEN_BOUNDARY"))
    if chunks and (not boundaries or chunks.count(",") != boundaries.count(",")):
        reason = "VLLM_MOE_CHUNK needs a VLLM_MOE_TOKEN_BOUNDARY with as many values."
        yield Remark("problem", "kills-ranks", reason, "Set both, or unset VLLM_MOE_CHUNK.")


def host_findings(root: Path) -> Iterator[Remark]:
    if slow := sorted(host.governors(root) - {"performance"}):
        reason = f"The CPU governor is {' and '.join(slow)}. With performance, a Gaudi 2 user decoded 69% faster."
        yield Remark("note", "cpu-governor", reason, "On the host, as root: cpupower frequency-set -g performance")
    if quota := host.cpu_quota(root):
        reason = (
            f"A quota limits this container to {quota:g} CPUs. Once it is used up, every rank is stopped for a time."
        )
        yield Remark("note", "cpu-quota", reason, "Remove the CPU limit, and keep the request.")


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


def plan_findings(
    env: Mapping[str, str], loaded: LoadedBridge, settings: Settings, setup: VllmSetup | None
) -> Iterator[Remark]:
    if settings.mode != "auto":
        return
    if not settings.plan:
        reason = "Mode auto has no plan, so it removes safeguards that nobody has tested on this machine."
        yield Remark("note", "no-plan", reason, "Run hpu-tp tune, and set HPU_TP_PLAN.")
        return
    try:
        plan = load_plan(settings.plan)
    except InputError as error:
        yield Remark("problem", "plan-unreadable", f"No rank will start: {error}.", "Correct or unset HPU_TP_PLAN.")
        return
    if loaded.error:
        return
    misfit = _misfit(plan, settings, env, loaded, setup)
    if misfit and _gaudi_plugins():  # Its workers start with more variables than the user has set.
        workers_env = {**env, **(setup or ask_vllm(None, env)).flags}
        misfit = _misfit(plan, settings, workers_env, load_bridge(workers_env), setup)
    if misfit:
        outcome = "No rank will start" if settings.strict else "All ranks will fall back to mode safe"
        remedy = "Run hpu-tp tune on this machine, with the variables and options that you serve with."
        yield Remark("problem", "plan-misfit", f"{outcome}, because the plan does not fit: {misfit}.", remedy)
    else:
        reason = f"The plan fits this bridge and these flags, and {_effect(plan)}."
        yield Remark("note", "plan-fits", reason, f"Use it with {_conditions(plan)}.")


def _misfit(
    plan: Plan, settings: Settings, env: Mapping[str, str], loaded: LoadedBridge, setup: VllmSetup | None
) -> str | None:
    """What only a rank can tell is taken to fit."""
    setup = setup or VllmSetup({})
    world_size = setup.world_size or plan.stack.world_size
    actual = plan_stack(settings, env, loaded.version, loaded.state.value, world_size, plan.stack.device)
    return plan_misfit(plan, actual) or engine_misfit(plan, setup.engine)


def _effect(plan: Plan) -> str:
    if plan.replays:
        return "approves replay in compile mode"
    if plan.replay:
        return f"keeps replay off in compile mode ({plan.replay.evidence})"
    return f"removes {len(plan.relaxed)} of {len(plan.sites)} breaks"


def _conditions(plan: Plan) -> str:
    model = " and ".join(plan.models) or "a program without hpu_tp.optimize"
    conditions = [model, f"world size {plan.stack.world_size}", plan.stack.device]
    conditions += [f"{name}={value}" for name, value in plan.engine.items() if value != "None"]
    return ", ".join(filter(None, conditions))


def vllm_findings(env: Mapping[str, str], setup: VllmSetup | None = None) -> Iterator[Remark]:
    needed = [*_gaudi_plugins(), *(["hpu_tp"] if _is_requested(env) else [])]
    if dropped := [name for name in needed if not _is_allowed(env, name)]:
        complete = dict.fromkeys(filter(None, [*map(str.strip, env["VLLM_PLUGINS"].split(",")), *dropped]))
        reason = f"VLLM_PLUGINS={env['VLLM_PLUGINS']!r} is an allow-list, and leaves out {', '.join(dropped)}."
        yield Remark("problem", "plugin-dropped", reason, f"unset VLLM_PLUGINS, or set it to {','.join(complete)}")
    if installed_version("vllm") and (why := _why_inert(env)):
        reason = f"hpu_tp's plugin is inert, because {why}."
        remedy = "Install hpu_tp with pip, export HPU_TP_MODE=safe, and let vLLM load the plugin."
        if _gaudi_plugins():
            yield Remark("problem", "plugin-inactive", f"{reason} The faults in the table go uncorrected.", remedy)
        else:
            yield Remark("note", "plugin-inactive", reason, remedy)
    if setup and setup.slices_experts:
        reason = (
            "Without expert parallelism, each rank's launches take a slice of every expert. "
            "With it, a Gaudi 2 user decoded 23% faster."
        )
        yield Remark("note", "no-expert-parallelism", reason, "Try --enable-expert-parallel, with hpu-tp bench --vllm.")


def _why_inert(env: Mapping[str, str]) -> str | None:
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="hpu_tp"):
        return "hpu_tp is on Python's path but not installed"
    if not _is_requested(env):
        return "neither HPU_TP_MODE nor HPU_TP_PLAN is set"
    return None if _is_allowed(env, "hpu_tp") else "VLLM_PLUGINS leaves it out"


def _is_requested(env: Mapping[str, str]) -> bool:
    return bool({"mode", "plan"} & given_values(env).keys())


def _is_allowed(env: Mapping[str, str], plugin: str) -> bool:
    """vLLM splits at commas and strips nothing. An empty value loads no plugin."""
    return "VLLM_PLUGINS" not in env or plugin in env["VLLM_PLUGINS"].split(",")


def _gaudi_plugins() -> list[str]:
    return [
        plugin.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for plugin in sorted(importlib.metadata.entry_points(group=group), key=lambda plugin: plugin.name)
        if plugin.module.partition(".")[0] == "vllm_gaudi"
    ]


if __name__ == "__main__":
    os.write(int(sys.argv[1]), msgspec.json.encode(_load()))

"""The effective mode and versions, with all findings."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path

import msgspec

from hpu_tp import emulator
from hpu_tp.checks.doctor.flags import conflicting_flags, fatal_flags, slow_flags, unreadable_flags
from hpu_tp.checks.doctor.host import host_findings
from hpu_tp.checks.doctor.loading import LoadedBridge, bridge_findings, load_bridge
from hpu_tp.checks.doctor.plan import plan_findings
from hpu_tp.checks.doctor.remark import Remark
from hpu_tp.checks.doctor.script import late_flags
from hpu_tp.checks.doctor.vllm import ask_vllm, gaudi_plugins, is_allowed, vllm_findings, why_inert
from hpu_tp.checks.vllm_engine import EngineChoice
from hpu_tp.integrations.vllm.corrections.table import FAULTS, Fault
from hpu_tp.settings import Settings
from hpu_tp.version import VERSION, installed_version

_PACKAGES = ("torch", "vllm", "vllm-gaudi", "vllm-hpu-extension")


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
    # Without the bridge or vllm-gaudi's plugins vLLM would only refuse, and so hide the finding that says why.
    can_ask = not loaded.error and all(is_allowed(env, name) for name in gaudi_plugins())
    setup = ask_vllm(engine, env) if engine and can_ask else None
    findings = [
        *unreadable_flags(env),
        *bridge_findings(loaded),
        *conflicting_flags(env, loaded.state, settings, under_vllm_gaudi=bool(gaudi_plugins())),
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
        plugin = "inert" if why_inert(env) else f"mode {settings.mode}"
    return Checkup(ok, settings, loaded, versions, flags, findings, plugin, FAULTS if gaudi_plugins() else ())

"""The effective mode and versions, and what is wrong with the environment."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path

import msgspec

import hpu_tp
from hpu_tp import emulator
from hpu_tp.bridge import State
from hpu_tp.checks.doctor.flags import conflicting_flags, late_flags, slow_flags, unreadable_flags
from hpu_tp.checks.doctor.loaded_bridge import LoadedBridge, load_bridge
from hpu_tp.checks.doctor.plan import plan_findings
from hpu_tp.checks.doctor.remarks import Remark
from hpu_tp.checks.doctor.vllm import has_vllm_gaudi, installed_version, vllm_findings
from hpu_tp.settings import Settings

_PACKAGES = ("torch", "vllm", "vllm-gaudi", "vllm-hpu-extension")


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
        *conflicting_flags(env, loaded.state, settings, under_vllm_gaudi=has_vllm_gaudi()),
        *slow_flags(env, loaded.state),
        # The emulator's defaults would hide a flag that comes too late on a Gaudi.
        *(late_flags(script, environ, loaded) if script else ()),
        *plan_findings(env, loaded, settings),
        *vllm_findings(env, settings),
    ]
    versions = {
        "hpu-tp": hpu_tp.__version__,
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


def _bridge_findings(loaded: LoadedBridge) -> list[Remark]:
    if loaded.error:
        remedy = "Correct any flag named here. Otherwise use the torch of Intel's container, which lazy mode needs."
        return [Remark("problem", "bridge-broken", f"The bridge does not load: {loaded.error}", remedy)]
    if loaded.state is State.ABSENT:
        reason = "Intel's habana_frameworks is not installed, so programs run on gloo and have no breaks to manage."
        return [Remark("note", "no-bridge", reason, "Use Intel's Gaudi container, or pass --emulate.")]
    return []

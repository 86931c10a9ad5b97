"""The effective mode and versions, and what is wrong with the environment."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path

import msgspec

import hpu_tp
from hpu_tp import emulator
from hpu_tp.bridge import State
from hpu_tp.checks.doctor.flags import conflicting_flags, late_flags, unreadable_flags
from hpu_tp.checks.doctor.plan import plan_findings
from hpu_tp.checks.doctor.stack import Finding, Stack, installed_version, load_stack
from hpu_tp.checks.doctor.vllm import vllm_findings
from hpu_tp.settings import Settings

_PACKAGES = ("torch", "vllm", "vllm-gaudi", "vllm-hpu-extension")


class Checkup(msgspec.Struct, frozen=True):
    ok: bool
    settings: Settings
    bridge: Stack
    versions: dict[str, str | None]
    flags: dict[str, str]
    findings: list[Finding]


def examine(*, emulate: bool, script: Path | None = None, environ: Mapping[str, str] = os.environ) -> Checkup:
    settings = Settings.from_env(environ)
    env = emulator.environment(environ) if emulate else dict(environ)
    stack = load_stack(env)
    defaulted = "PT_HPU_ENABLE_LAZY_COLLECTIVES" not in environ
    findings = [
        *unreadable_flags(env),
        *_bridge_findings(stack),
        *conflicting_flags(env, stack.state, settings, defaulted=defaulted),
        # The emulator's defaults would hide a flag that comes too late on a Gaudi.
        *(late_flags(script, environ, stack) if script else ()),
        *plan_findings(env, stack, settings),
        *vllm_findings(env, settings),
    ]
    versions = {
        "hpu-tp": hpu_tp.__version__,
        "python": platform.python_version(),
        "habana-torch-plugin": stack.version or installed_version("habana-torch-plugin"),
        **{name: installed_version(name) for name in _PACKAGES},
    }
    flags = {
        name: value if value.isprintable() else repr(value)
        for name, value in sorted(env.items())
        if name.startswith(("PT_HPU_", "PT_ENABLE_", "VLLM_PLUGINS"))
    }
    findings.sort(key=lambda finding: finding.severity != "problem")
    return Checkup(all(finding.severity == "note" for finding in findings), settings, stack, versions, flags, findings)


def _bridge_findings(stack: Stack) -> list[Finding]:
    if stack.error:
        remedy = "Correct any flag named here. Otherwise use the torch of Intel's container, which lazy mode needs."
        return [Finding("problem", "bridge-broken", f"The bridge does not load: {stack.error}", remedy)]
    if stack.state is State.ABSENT:
        reason = "Intel's habana_frameworks is not installed, so programs run on gloo and have no breaks to manage."
        return [Finding("note", "no-bridge", reason, "Use Intel's Gaudi container, or pass --emulate.")]
    return []

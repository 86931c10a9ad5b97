"""Faults of an installed vLLM. Nothing of vLLM is imported."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpu_tp.checks.doctor.stack import Finding, installed_version
from hpu_tp.settings import Settings, given_values

_FIRST_WITHOUT_THE_ALL_REDUCE = (0, 24)


def vllm_findings(env: Mapping[str, str], settings: Settings) -> Iterator[Finding]:
    requested = settings.mode != "off" and bool({"mode", "plan"} & given_values(env).keys())
    needed = [*_gaudi_plugins(), *(["hpu_tp"] if requested else [])]
    # vLLM splits at commas and strips nothing. An empty value loads no plugin.
    allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else needed
    if dropped := [name for name in needed if name not in allowed]:
        complete = dict.fromkeys(filter(None, [*map(str.strip, allowed), *dropped]))
        reason = f"VLLM_PLUGINS={env['VLLM_PLUGINS']!r} is an allow-list, and leaves out {', '.join(dropped)}."
        yield Finding("problem", "plugin-dropped", reason, f"unset VLLM_PLUGINS, or set it to {','.join(complete)}")
    version = installed_version("vllm")
    if version and _has_the_norm_fault(version):
        reason = (
            f"With vLLM {version}, vllm-gaudi's MiniMax-M2 gives wrong results at TP>1: its q/k norm calls a method "
            "that no longer all-reduces, so each rank normalises by its own shard. HPU_TP_MODE=off keeps the fault."
        )
        if requested and "hpu_tp" in allowed:
            yield Finding("note", "minimax-qk-norm", reason, f"None: HPU_TP_MODE={settings.mode} corrects it.")
        else:
            yield Finding(
                "problem", "minimax-qk-norm", reason, "Set HPU_TP_MODE=safe, and let vLLM load hpu_tp's plugin."
            )
    elif version and settings.mode != "off" and not requested:
        reason = "vLLM is installed, but hpu_tp's plugin does nothing until HPU_TP_MODE or HPU_TP_PLAN is set."
        yield Finding("note", "plugin-inactive", reason, "export HPU_TP_MODE=safe")


def _gaudi_plugins() -> list[str]:
    return [
        plugin.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for plugin in sorted(importlib.metadata.entry_points(group=group), key=lambda plugin: plugin.name)
        if plugin.module.partition(".")[0] == "vllm_gaudi"
    ]


def _has_the_norm_fault(vllm_version: str) -> bool:
    package = importlib.util.find_spec("vllm_gaudi")
    if not package or tuple(map(int, re.findall(r"\d+", vllm_version)[:2])) < _FIRST_WITHOUT_THE_ALL_REDUCE:
        return False
    models = [Path(folder, "models", "minimax_m2.py") for folder in package.submodule_search_locations or ()]
    return any(model.is_file() and b"RMSNormTP.forward_qk(" in model.read_bytes() for model in models)

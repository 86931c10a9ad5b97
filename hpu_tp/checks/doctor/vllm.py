"""Faults of an installed vLLM. Nothing of vLLM is imported."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpu_tp.checks.doctor.remarks import Remark
from hpu_tp.settings import Settings, given_values

_FIRST_WITHOUT_THE_ALL_REDUCE = (0, 24)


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
    for rule, cause in faults.items():
        reason = f"With vLLM {version}, vllm-gaudi's MiniMax-M2 gives wrong results at TP>1: {cause}."
        if requested and "hpu_tp" in allowed:
            yield Remark("note", rule, reason, f"None: HPU_TP_MODE={settings.mode} corrects it.")
        else:
            yield Remark("problem", rule, reason, "Set HPU_TP_MODE to any mode, and let vLLM load hpu_tp's plugin.")
    if not faults and not requested:
        reason = "vLLM is installed, but hpu_tp's plugin does nothing until HPU_TP_MODE or HPU_TP_PLAN is set."
        yield Remark("note", "plugin-inactive", reason, "export HPU_TP_MODE=safe")


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def has_vllm_gaudi() -> bool:
    return bool(_gaudi_plugins())


def _gaudi_plugins() -> list[str]:
    return [
        plugin.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for plugin in sorted(importlib.metadata.entry_points(group=group), key=lambda plugin: plugin.name)
        if plugin.module.partition(".")[0] == "vllm_gaudi"
    ]


def _minimax_faults(vllm_version: str) -> Iterator[tuple[str, str]]:
    package = importlib.util.find_spec("vllm_gaudi")
    folders = package.submodule_search_locations or () if package else ()
    models = [Path(folder, "models", "minimax_m2.py") for folder in folders]
    source = b"".join(model.read_bytes() for model in models if model.is_file())
    release = tuple(map(int, re.findall(r"\d+", vllm_version)[:2]))
    if b"RMSNormTP.forward_qk(" in source and release >= _FIRST_WITHOUT_THE_ALL_REDUCE:
        cause = "its q/k norm calls a method that no longer all-reduces, so each rank normalises by its own shard"
        yield "minimax-qk-norm", cause
    if b"all_reduce(final_hidden_states)" in source and b"reduce_results=False" not in source:
        yield "minimax-moe-twice", "it all-reduces the experts' output, which they have already reduced"

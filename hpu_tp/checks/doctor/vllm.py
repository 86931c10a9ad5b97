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
    for rule, fault in faults.items():
        reason = f"With vLLM {version}, vllm-gaudi's MiniMax-M2 {fault}."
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

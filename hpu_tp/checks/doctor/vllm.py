"""Which plugins vLLM loads, and what it makes of the user's variables and options. No device is opened."""

import importlib.metadata
import os
from collections.abc import Iterator, Mapping

from msgspec import Struct

from hpu_tp.checks.doctor.remark import Remark
from hpu_tp.checks.vllm_engine import EngineChoice, Launcher, configured
from hpu_tp.launch.ranks import Deadline
from hpu_tp.settings import given_values
from hpu_tp.version import installed_version

_SECONDS = 600


class VllmSetup(Struct, frozen=True):
    """The fields after the first are known only for a model."""

    flags: dict[str, str]
    """The bridge's variables, as its workers inherit them. vllm-gaudi sets some of its own."""
    engine: dict[str, str] = {}
    world_size: int | None = None
    slices_experts: bool = False
    """Whether each of several ranks holds a slice of every expert."""


def ask_vllm(choice: EngineChoice | None, env: Mapping[str, str]) -> VllmSetup:
    with Launcher(choice or EngineChoice("")) as launcher, launcher.naming_causes():
        return launcher.job(describe, choice, env).finish(deadline=Deadline(_SECONDS))[0]


def describe(choice: EngineChoice | None) -> Iterator[VllmSetup]:
    if choice is None:
        from vllm.platforms import current_platform  # noqa: F401  (That loads vllm-gaudi's platform.)

        yield VllmSetup(_flags())
        return
    config = configured(choice)
    from hpu_tp.integrations.vllm.plan import engine_options

    parallel = config.parallel_config
    world_size = parallel.world_size * parallel.data_parallel_size
    shares_experts = config.model_config.is_moe and parallel.tensor_parallel_size * parallel.data_parallel_size > 1
    yield VllmSetup(
        _flags(), engine_options(config), world_size, shares_experts and not parallel.enable_expert_parallel
    )


def _flags() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if name.startswith("PT_") and text.isprintable()}


def vllm_findings(env: Mapping[str, str], setup: VllmSetup | None = None) -> Iterator[Remark]:
    needed = [*gaudi_plugins(), *(["hpu_tp"] if _is_requested(env) else [])]
    if dropped := [name for name in needed if not is_allowed(env, name)]:
        complete = dict.fromkeys(filter(None, [*map(str.strip, env["VLLM_PLUGINS"].split(",")), *dropped]))
        reason = f"VLLM_PLUGINS={env['VLLM_PLUGINS']!r} is an allow-list, and leaves out {', '.join(dropped)}."
        yield Remark("problem", "plugin-dropped", reason, f"unset VLLM_PLUGINS, or set it to {','.join(complete)}")
    if installed_version("vllm") and (why := why_inert(env)):
        reason = f"hpu_tp's plugin is inert, because {why}."
        remedy = "Install hpu_tp with pip, export HPU_TP_MODE=safe, and let vLLM load the plugin."
        if gaudi_plugins():
            yield Remark("problem", "plugin-inactive", f"{reason} The faults in the table go uncorrected.", remedy)
        else:
            yield Remark("note", "plugin-inactive", reason, remedy)
    if setup and setup.slices_experts:
        reason = (
            "Without expert parallelism, each rank's launches take a slice of every expert. "
            "With it, a Gaudi 2 user decoded 23% faster."
        )
        yield Remark("note", "no-expert-parallelism", reason, "Try --enable-expert-parallel, with hpu-tp bench --vllm.")


def why_inert(env: Mapping[str, str]) -> str | None:
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="hpu_tp"):
        return "hpu_tp is on Python's path but not installed"
    if not _is_requested(env):
        return "neither HPU_TP_MODE nor HPU_TP_PLAN is set"
    return None if is_allowed(env, "hpu_tp") else "VLLM_PLUGINS leaves it out"


def _is_requested(env: Mapping[str, str]) -> bool:
    return bool({"mode", "plan"} & given_values(env).keys())


def is_allowed(env: Mapping[str, str], plugin: str) -> bool:
    """vLLM splits at commas and strips nothing. An empty value loads no plugin."""
    return "VLLM_PLUGINS" not in env or plugin in env["VLLM_PLUGINS"].split(",")


def gaudi_plugins() -> list[str]:
    return [
        plugin.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for plugin in sorted(importlib.metadata.entry_points(group=group), key=lambda plugin: plugin.name)
        if plugin.module.partition(".")[0] == "vllm_gaudi"
    ]

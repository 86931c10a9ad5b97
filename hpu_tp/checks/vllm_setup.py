"""What vLLM makes of the user's variables and options, found by asking it. No device is opened."""

import os
from collections.abc import Iterator, Mapping

from msgspec import Struct

from hpu_tp.checks.vllm_engine import EngineChoice, Launcher, configured
from hpu_tp.errors import HpuTpError, InputError
from hpu_tp.launch.ranks import Deadline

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
    with Launcher(choice or EngineChoice("")) as launcher:
        try:
            return launcher.job(describe, choice, env).finish(deadline=Deadline(_SECONDS))[0]
        except InputError:
            raise
        except HpuTpError as error:
            raise HpuTpError(launcher.cause_of_failure() or str(error)) from None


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

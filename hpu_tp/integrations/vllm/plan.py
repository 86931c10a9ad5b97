"""Holds a plan to the engine's options, on any number of ranks."""

from typing import Any

from hpu_tp.collectives.startup import start_up
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, logger
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.plans import gate

# By section of vLLM's configuration. They decide a step's shapes, its ops or its collectives.
_OPTIONS = {
    "model_config": ("dtype", "quantization", "enforce_eager", "max_model_len"),
    "cache_config": ("cache_dtype", "enable_prefix_caching"),
    "parallel_config": ("pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    "scheduler_config": ("max_num_seqs", "max_num_batched_tokens", "async_scheduling"),
    "speculative_config": ("num_speculative_tokens",),
    "lora_config": ("max_loras",),
}


def engine_options(vllm_config: Any) -> dict[str, str]:
    options = {}
    for section, names in _OPTIONS.items():
        for name in names:
            value = getattr(getattr(vllm_config, section), name, None)
            options[name] = str(value).removeprefix("torch.")
    return options


class PlanInForce(Part):
    name = "plan"

    def before_weights(self) -> None:
        """The groups were made without the engine's options, and a single rank has made no Communicator at all."""
        group = find("vllm.distributed", "get_tp_group")().device_group
        start_up(group, self.settings, engine_options(self.vllm_config))

    def after_loading(self) -> None:
        if self.settings.mode != "auto":
            raise DeclinedError(f"the mode is {self.settings.mode}")
        if misfit := gate.misfit():
            raise DeclinedError(f"{self.settings.plan} does not fit: {misfit}")
        if self.settings.plan:
            return
        if find("vllm.distributed", "get_world_group")().rank == 0:
            logger.warning(
                "hpu_tp: auto has no plan, so it removes safeguards that nobody has tested on this machine. "
                "Run hpu-tp tune, and set HPU_TP_PLAN."
            )
        raise DeclinedError("HPU_TP_PLAN is not set")

    def describe(self) -> str:
        return f"{self.settings.plan} fits this engine."

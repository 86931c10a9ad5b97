"""Offers the decode steps of a compiled model to replay."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, logger, surround
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.replay import Hints, Replayer, attach
from hpu_tp.replay.watch import forward_hooks

# Their loops do nothing but hand each layer's results to the next. vllm-gaudi's own versions start with "Hpu".
_KNOWN_MODELS = ("MiniMaxM2ForCausalLM", "LlamaForCausalLM", "MixtralForCausalLM", "Qwen3MoeForCausalLM")
_STEP_MARKING_HOOK = "modify_model_layers.<locals>.forward_hook"


class DecodeReplay(Part):
    name = "replay"
    subject = "the guards of the compiled layers"
    replayer: Replayer | None = None

    def after_wrapping(self) -> None:
        config = self.vllm_config
        lazy = bridge.state() in (bridge.State.LAZY, bridge.State.LAZY_COLLECTIVES)
        if self.settings.mode != "auto" or lazy or config.model_config.enforce_eager:
            return
        if obstacle := self._obstacle():
            raise DeclinedError(obstacle)
        context = find("vllm.forward_context", "get_forward_context")
        hints = Hints(
            skips_step=lambda: getattr(context().attn_metadata, "is_prompt", True),
            inert=_inert(self.model, config),
            plain_loop=(self.model.get_submodule("model"), "layers"),
            logger=logger,
        )
        self.replayer = attach(self.model, self.settings, hints)
        # Sleeping, waking and swapping models all move the model, and recordings would keep the old memory in use.
        surround(self.runner.model, "to", self.replayer.forget)
        surround(self.runner, "initialize_kv_cache", self.replayer.forget)

    def _obstacle(self) -> str | None:
        config, name = self.vllm_config, type(self.model).__name__
        obstacles = {
            "this runner does not compile each layer by itself": not getattr(
                getattr(self.runner, "compile_config", None), "regional_compilation", False
            ),
            f"replay has not been tested with {name}": name.removeprefix("Hpu") not in _KNOWN_MODELS,
            "replay has not been tested with LoRA": config.lora_config,
            "replay has not been tested with speculative decoding": config.speculative_config,
            "replay has not been tested with KV connectors": config.kv_transfer_config,
            "replay has not been tested with data parallelism": config.parallel_config.data_parallel_size > 1,
            "replay has not been tested with pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        }
        return next((reason for reason, present in obstacles.items() if present), None)

    def before_reloading(self) -> None:
        if self.replayer:
            self.replayer.forget()

    def describe(self) -> str:
        return "It replays the compiled layers of decode steps without their guards." if self.replayer else ""


def _inert(model: nn.Module, config: Any) -> Callable[[Any], bool]:
    # A layer looks only itself up in this table, and each layer is watched anyway.
    inert = [config.compilation_config.static_forward_context]
    for module in model.modules():
        # In compile mode mark_step does nothing.
        hooks = [hook for table in forward_hooks(module) for hook in table.values()]
        inert += [hook.__code__ for hook in hooks if getattr(hook, "__qualname__", "") == _STEP_MARKING_HOOK]
        # These read their experts from tuples of views, and not from the hundreds of modules that they also hold.
        if type(module).__module__ == "vllm_gaudi.extension.ops" and getattr(module, "_cached_w13_views", None):
            inert += module.w13_list, module.w2_list
    by_id = {id(each): each for each in inert}
    return lambda value: id(value) in by_id

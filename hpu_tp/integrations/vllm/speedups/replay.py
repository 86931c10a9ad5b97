"""Offers the steps of a compiled model to replay, which proves for itself which layers it may take."""

from hpu_tp import bridge
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, logger, surround
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.speedups.layer_loop import shorten_layer_loop
from hpu_tp.plans import gate
from hpu_tp.replay import Replayer, attach, internals


class DecodeReplay(Part):
    name = "replay"
    replayer: Replayer | None = None

    def after_wrapping(self) -> None:
        if reason := self._why_not_replay():
            raise DeclinedError(reason)
        forward_context = find("vllm.forward_context", "get_forward_context")
        self.replayer = attach(self.model, self.settings)
        self.replayer.context = lambda: forward_context().attn_metadata
        self.replayer.logger = logger
        shorten_layer_loop(self.model)
        # These change every layer. Sleeping, waking and swapping models all move the model.
        surround(self.runner.model, "to", self.replayer.forget)
        surround(self.runner, "initialize_kv_cache", self.replayer.forget)

    def _why_not_replay(self) -> str | None:
        if self.settings.mode != "auto":
            return "only mode auto replays"
        if self.settings.replay_audit == 1:
            return "HPU_TP_REPLAY_AUDIT=1 audits every layer in every step"
        if bridge.state() in (bridge.State.LAZY, bridge.State.LAZY_COLLECTIVES):
            return "lazy mode has no guards"
        if self.vllm_config.model_config.enforce_eager:
            return "nothing is compiled under enforce_eager"
        if not getattr(getattr(self.runner, "compile_config", None), "regional_compilation", False):
            return "this runner does not compile each layer by itself"
        return internals.why_unfit()

    def why_idle(self) -> str | None:
        if self.replayer and self.replayer.steps:
            return self.replayer.why_not
        return gate.replay_refusal(self.settings)

    def counts(self) -> dict[str, int]:
        replayer = self.replayer
        assert replayer is not None
        return {
            "replayed_steps": replayer.replayed_steps,
            "guarded_steps": replayer.steps - replayer.replayed_steps,
            "replay_fallbacks": replayer.fallbacks,
            "failed_audits": replayer.failed_audits,
        }

    def before_reloading(self) -> None:
        if self.replayer:
            self.replayer.forget()

    def describe(self) -> str:
        return "From a bucket's third step, it replays the compiled layers without their guards."

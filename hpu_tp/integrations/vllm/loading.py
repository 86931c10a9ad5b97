"""Follows each model through vLLM's loader and the model runner, and calls the parts at each stage."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from hpu_tp.hooks import when_imported
from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, logger, replace_everywhere, surround
from hpu_tp.integrations.vllm.metrics import MetricsTable
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.status import Status
from hpu_tp.settings import Settings

_LOADER = "vllm.model_executor.model_loader.utils"
_RUNNERS = {
    "vllm_gaudi.v1.worker.hpu_model_runner": "HPUModelRunner",
    "vllm.v1.worker.hpu_model_runner": "HPUModelRunner",  # This and the next are the fork's.
    "vllm.worker.hpu_model_runner": "HPUModelRunnerBase",
}
_WRAP = "_maybe_wrap_in_hpu_graph"


class _Adapted:
    """One model, the parts that are still on for it, and why the others are not."""

    def __init__(self, model: nn.Module, parts: list[Part], declined: dict[str, str]) -> None:
        self.model = model
        self.parts = parts
        self.declined = declined
        self.loaded = False
        self._reloading = False

    def run(self, stage: str) -> None:
        _run_stage(stage, self.parts, self.declined)

    def finish_loading(self) -> None:
        if not self.loaded:
            self.loaded = True
            self.run("after_loading")

    def watch_reloads(self, runner: Any) -> None:
        """Under a runner a reload lasts until the next step, since it may come tensor by tensor, or during sleep."""
        if runner is None:
            surround(self.model, "load_weights", self._begin_reload, self._end_reload)
        else:
            surround(self.model, "load_weights", self._begin_reload)
            surround(runner, "reload_weights", self._begin_reload)
            surround(runner, "execute_model", self._end_reload)

    def _begin_reload(self) -> None:
        if not self._reloading:
            self._reloading = True
            for part in self.parts:
                part.before_reloading()

    def _end_reload(self) -> None:
        if self._reloading:
            for part in self.parts:
                part.after_reloading()
            self._reloading = False


class Loading:
    def __init__(self, settings: Settings, parts: Sequence[type[Part]]) -> None:
        self._settings = settings
        self._names = [part.name for part in parts]
        self._parts = [part for part in parts if part.corrects_stock or settings.mode != "off"]
        self._declined = {part.name: "the mode is off" for part in parts if part not in self._parts}
        self._metrics = MetricsTable(self._names)
        self._runner: Any = None
        self._models: list[_Adapted] = []  # Of the load in progress: the served model, then any draft.
        self._depth = 0

    def install(self) -> None:
        _run_stage("at_plugin_load", self._parts, self._declined, self._settings)
        self._metrics.offer_to_scrapes()
        # Importing the loader here would bind names that vllm-gaudi's plugin has yet to replace, if it comes later.
        when_imported(_LOADER, self._hook_loader)
        for module, name in _RUNNERS.items():
            when_imported(module, functools.partial(self._hook_runner, module, name))

    def _hook_loader(self) -> None:
        """Every loader builds its model through `initialize_model`, whichever plugin registered the model's class."""
        try:
            initialize = find(_LOADER, "initialize_model")
            if "vllm_config" not in inspect.signature(initialize).parameters:
                raise DeclinedError("initialize_model takes no vllm_config")
        except DeclinedError as error:
            logger.warning("hpu_tp: It leaves the model, with any fault that it has, alone, because %s.", error)
            return

        def initialize_and_adapt(vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
            self._depth += 1
            try:
                model = initialize(vllm_config, *args, **kwargs)
            finally:
                self._depth -= 1
            if self._depth == 0:  # A multimodal model builds its language model through the same function.
                self._adapt(model, vllm_config)
            return model

        replace_everywhere("initialize_model", initialize, functools.wraps(initialize)(initialize_and_adapt))

    def _finish_after_processing(self) -> None:
        """Under an unknown runner, this is the last that the plugin sees of a load."""
        name = "process_weights_after_loading"
        process = find(_LOADER, name)  # Not sooner, since vllm-gaudi replaces it.

        def process_and_finish(*args: Any, **kwargs: Any) -> None:
            replace_everywhere(name, process_and_finish, process)
            process(*args, **kwargs)
            self._finish()

        replace_everywhere(name, process, process_and_finish)

    def _hook_runner(self, module_name: str, class_name: str) -> None:
        module = sys.modules[module_name]
        runner_class: Any = getattr(module, class_name, None)
        if (load := getattr(runner_class, "load_model", None)) is None:
            return
        wrapper_home = runner_class if hasattr(runner_class, _WRAP) else module
        wrap: Any = getattr(wrapper_home, _WRAP, None)

        @functools.wraps(load)
        def load_model(runner: Any, *args: Any, **kwargs: Any) -> None:
            self._runner = runner
            self._models = []
            try:
                load(runner, *args, **kwargs)
                self._finish()
            finally:
                self._runner = None
                self._models = []

        @functools.wraps(wrap)
        def finish_loading_and_wrap(*args: Any, **kwargs: Any) -> Any:
            for adapted in self._models:
                adapted.finish_loading()
            return wrap(*args, **kwargs)

        runner_class.load_model = load_model
        if wrap:
            setattr(wrapper_home, _WRAP, finish_loading_and_wrap)

    def _adapt(self, model: nn.Module, vllm_config: Any) -> None:
        is_draft = bool(self._runner and self._models)
        wanted = [part for part in self._parts if part.adapts_drafts or not is_draft]
        parts = [part(self._settings, model, vllm_config, self._runner) for part in wanted]
        adapted = _Adapted(model, parts, dict(self._declined))
        self._models.append(adapted)
        with find("vllm.config", "set_current_vllm_config")(vllm_config):
            adapted.run("before_weights")
        # A vLLM that can reload weights has noted every parameter's shape and loader, and a part may have changed some.
        if record := getattr(sys.modules[_LOADER], "record_metadata_for_reloading", None):
            record(model)
        if self._runner is None:
            self._finish_after_processing()

    def _finish(self) -> None:
        models = self._models
        self._models = []
        for adapted in models:
            adapted.finish_loading()
            adapted.run("after_wrapping")
            adapted.watch_reloads(self._runner)
        if not models:
            return
        served = models[0]
        status = Status(self._settings, self._names, served.parts, served.declined)
        if self._runner is not None:
            self._runner.hpu_tp_status = status
            self._metrics.follow(self._runner, status)
        if find("vllm.distributed", "get_world_group")().rank == 0:
            logger.info("%s", status.table(served.model))


def _run_stage(stage: str, parts: list[Any], declined: dict[str, str], *args: Any) -> None:
    """A part that declines leaves `parts`, and its reason joins `declined`."""
    for part in list(parts):
        try:
            getattr(part, stage)(*args)
        except DeclinedError as error:
            parts.remove(part)
            declined[part.name] = str(error)

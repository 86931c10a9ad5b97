"""What runners such as vllm-gaudi need in order to run on CPUs. Putting this folder on the path turns this on."""

import functools
import gc
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from hpu_tp import bridge
from hpu_tp.emulator.flags import own_variable
from hpu_tp.hooks import when_imported

_libraries: list[Any] = []


def prepare() -> None:
    """torch calls this at the end of its import, in each process."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # Full collections take a quarter of the time of importing vLLM.
    bridge.when_loaded(_extend_emulator)
    when_imported("vllm_gaudi.v1.worker.hpu_model_runner", gc.freeze)  # It collects at each reading of memory.
    when_imported("vllm_gaudi.v1.worker.hpu_model_runner", _pin_new_tensors)
    when_imported("vllm_gaudi.models", _tolerate_broken_pixtral)
    when_imported("torchvision.extension", _declare_missing_vision_ops)
    when_imported("vllm.entrypoints.openai.cli_args", _listen_on_loopback)
    when_imported("vllm.model_executor.models.registry", _inspect_models_in_process)
    when_imported("vllm_gaudi.platform", _allow_fp32)
    when_imported("vllm_gaudi.platform", _name_our_dispatch_key)
    when_imported("vllm.v1.attention.selector", _accept_fp32_cache)


def _extend_emulator() -> None:
    importlib.import_module("emulated_extras").extend_face()


def _pin_new_tensors() -> None:
    """The runner asks `torch.tensor` for pinned memory, which torch gives a device written in Python only as a copy."""
    torch: Any = sys.modules["torch"]
    importlib.import_module("torch.utils._device")._device_constructors()  # It must remember the original.
    new = torch.tensor

    @functools.wraps(new)
    def tensor(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        result = new(*args, **kwargs)
        return result.pin_memory() if pin_memory else result

    torch.tensor = tensor


def _declare_missing_vision_ops() -> None:
    """PyPI's torchvision cannot load its C++ half beside a CPU build of torch, but needs these names to import."""
    if not sys.modules["torchvision.extension"]._has_ops():
        _libraries.append(library := sys.modules["torch"].library.Library("torchvision", "FRAGMENT"))
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _tolerate_broken_pixtral() -> None:
    """vLLM's Pixtral does not import with later transformers, which would stop the registration of every model."""
    models: Any = sys.modules["vllm_gaudi.models"]
    register, name = models.register_model, "vllm_gaudi.models.pixtral"

    def register_despite_pixtral() -> None:
        try:
            importlib.import_module(name)
        except ImportError:
            placeholder = sys.modules[name] = ModuleType(name)
            vars(placeholder)["HPUPixtralForConditionalGeneration"] = None
            register()
            del sys.modules[name]  # Whoever serves Pixtral gets the real error.
        else:
            register()

    models.register_model = register_despite_pixtral


def _listen_on_loopback() -> None:
    module: Any = sys.modules["vllm.entrypoints.openai.cli_args"]
    make_parser = module.make_arg_parser

    @functools.wraps(make_parser)
    def make_loopback_parser(parser: Any) -> Any:
        parser = make_parser(parser)
        parser.set_defaults(host="127.0.0.1")
        return parser

    module.make_arg_parser = make_loopback_parser


def _inspect_models_in_process() -> None:
    """vLLM starts another Python for this, only to keep CUDA out of the parent."""
    registry: Any = sys.modules["vllm.model_executor.models.registry"]
    registry._run_in_subprocess = lambda inspect: inspect()


def _wants_fp32() -> bool:
    return own_variable(os.environ, "HPU_EMULATOR_FP32", "(?i)0|1|true|false", "1 or 0").lower() in ("1", "true")


def _allow_fp32() -> None:
    platform = sys.modules["vllm_gaudi.platform"].HpuPlatform
    update = platform.check_and_update_config

    def update_then_widen(config: Any) -> None:
        update(config)
        if config.model_config is not None and _wants_fp32():
            config.model_config.dtype = sys.modules["torch"].float32

    platform.check_and_update_config = staticmethod(update_then_widen)


def _name_our_dispatch_key() -> None:
    """vLLM registers its custom ops under it, such as the MoE layer of data parallelism."""
    sys.modules["vllm_gaudi.platform"].HpuPlatform.dispatch_key = "PrivateUse1"


def _accept_fp32_cache() -> None:
    """vllm-gaudi passes the cache's dtype by name, and vLLM's list of names has no float32."""
    selector: Any = sys.modules["vllm.v1.attention.selector"]
    if names_in := getattr(selector, "get_args", None):
        selector.get_args = lambda literal: (*names_in(literal), "float32")

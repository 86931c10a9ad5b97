"""Runs the communicator and model files of a vllm-gaudi or vllm-fork checkout against the plugin, on the emulator.

scripts/check-runner starts it. The Gaudi's kernels (attention, experts) are plain torch here, and there is no engine.
"""

import argparse
import enum
import importlib
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import torch

from hpu_tp import bridge, emulator
from tests.integrations.vllm import checkpoints, processes

TOLERANCE = 1e-4


class Case(NamedTuple):
    family: str
    tp: int
    mode: str
    strategy: str = ""
    fp8: str | None = None


def cases(has_minimax):
    yield from (Case("Llama", 2, mode) for mode in ("off", "safe", "auto"))
    if has_minimax:
        for tp in (2, 4):
            yield Case("MiniMaxM2", tp, "off")
            yield Case("MiniMaxM2", tp, "safe", "fused")
            yield from (Case("MiniMaxM2", tp, "auto", name) for name in ("split", "fused", "replicated", "adaptive"))
        yield Case("MiniMaxM2", 2, "auto", "adaptive", "block")
        yield Case("MiniMaxM2", 4, "auto", "replicated", "block")


def load_emulator():
    os.environ.update(emulator.environment({**os.environ, "PT_HPU_ENABLE_CACHE_METRICS": "1"}))
    sys.path.insert(0, str(emulator.FACE))
    bridge.load()
    # The runners import these from Intel's package, for features that are not run here.
    dynamo = importlib.import_module("torch._dynamo")
    dynamo.register_backend(dynamo.lookup_backend("eager"), "hpu_backend")
    sys.modules["habana_frameworks.torch"].torch = torch
    devices = enum.Enum("synDeviceType", ["synDeviceGaudi", "synDeviceGaudi2", "synDeviceGaudi3"])
    for path, names in {
        "core.weight_sharing": {"HabanaParameterWrapper": type("HabanaParameterWrapper", (), {})},
        "utils.experimental": {"synDeviceType": devices, "_get_device_type": lambda: devices.synDeviceGaudi3},
    }.items():
        parent, _, name = f"habana_frameworks.torch.{path}".rpartition(".")
        module = sys.modules[f"{parent}.{name}"] = types.ModuleType(f"{parent}.{name}")
        vars(module).update(names)
        setattr(sys.modules[parent], name, module)


class Gaudi:
    """vllm-gaudi's files, on the official vLLM and the tests' platform."""

    extension = "vllm_gaudi.extension"
    has_minimax = True
    moe_reduces = True

    def __init__(self):
        from vllm import ModelRegistry
        from vllm.platforms import current_platform

        from tests.integrations.vllm import engines

        engines.preload()
        path = "vllm_gaudi.distributed.device_communicators.hpu_communicator"
        importlib.import_module(path)
        type(current_platform).communicator = f"{path}.HpuCommunicator"
        model = importlib.import_module("vllm_gaudi.models.minimax_m2").HpuMiniMaxM2ForCausalLM
        ModelRegistry.register_model("MiniMaxM2ForCausalLM", model)

    def options(self, case):
        return {}

    def prepare(self, case):
        if case.fp8:
            importlib.import_module("vllm_gaudi.ops.hpu_fp8")

    def logits_of(self, model):
        return model.compute_logits


class Fork:
    """The fork's whole `vllm` package, with its own platform, groups, layers and loader."""

    extension = "vllm_hpu_extension"
    moe_reduces = False

    def __init__(self):
        from vllm import ModelRegistry
        from vllm.model_executor import models
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        self.has_minimax = Path(models.__file__).with_name("minimax_m2.py").exists()
        for module, name in [("llama", "LlamaForCausalLM"), ("minimax_m2", "MiniMaxM2ForCausalLM")]:
            if module == "llama" or self.has_minimax:
                ModelRegistry.register_model(
                    name, getattr(importlib.import_module(f"{models.__name__}.{module}"), name)
                )
        Fp8Config.get_supported_act_dtypes = classmethod(lambda cls: [torch.float32])

    def options(self, case):
        from vllm.config import CompilationConfig

        native = CompilationConfig(custom_ops=["none"])
        overrides = {"rope_theta": 5e6} if case.family == "MiniMaxM2" else {}
        return {"weights_load_device": "cpu", "compilation_config": native, "hf_overrides": overrides}

    def prepare(self, case):
        from vllm.attention.backends.hpu_attn import HPUAttentionImpl
        from vllm.model_executor.layers.fused_moe import layer
        from vllm.model_executor.layers.quantization import fp8
        from vllm.platforms import current_platform

        HPUAttentionImpl.__init__ = lambda self, *args, **kwargs: torch.nn.Module.__init__(self)
        # The experts keep their weights and loader, but get no Gaudi op.
        layer.is_hpu = False
        fp8.Fp8MoEMethod = lambda quant_config: layer.UnquantizedFusedMoEMethod(moe=None)
        layer.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda self, experts: None
        if case.mode == "off":  # The emulator has no gather, so the stock run collects its logits as V1 does.
            type(current_platform).use_all_gather = staticmethod(lambda: True)

    def logits_of(self, model):
        return lambda hidden: model.compute_logits(hidden, None)


def measure(runner, case, checkpoint):
    """The largest error against transformers, and the collectives and launches of a step."""
    from tests.integrations.vllm import bare

    def use(config):
        importlib.import_module(f"{runner.extension}.environment").set_vllm_config(config)
        runner.prepare(case)
        model = bare.load(config)
        batches = checkpoint.sequences
        if case.family == "MiniMaxM2":
            bare.use_plain_experts(model, runner.moe_reduces)
        if case.family == "MiniMaxM2" or isinstance(runner, Fork):
            batches = [[sequence] for sequence in batches]  # Activations are 3-D on a Gaudi.
        return bare.emulated_steps(model, config, batches, runner.logits_of(model))

    env = {"HPU_TP_MODE": case.mode, "HPU_TP_QK_NORM": case.strategy}
    ((lazy, replay, collectives), *_), log = bare.on_ranks(
        use, checkpoint.path, case.tp, env, emulate=True, **runner.options(case)
    )
    if ("hpu_tp: mode" in log) == (case.mode == "off"):
        raise processes.ProcessFailedError(f"{log}\nthe plugin's log line does not fit mode {case.mode}")
    logprobs = torch.stack([lazy.logprobs, replay.logprobs]).view(checkpoint.logprobs.shape)
    return (logprobs - checkpoint.logprobs).abs().max().item(), collectives, lazy.launches


def counters_reach_the_profiler(runner, checkpoint):
    from tests.integrations.vllm import bare

    def use(config):
        importlib.import_module(f"{runner.extension}.environment").set_vllm_config(config)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)  # The profiler makes its file here.
            profiler = importlib.import_module(f"{runner.extension}.profiler").HabanaHighLevelProfiler()
            runner.prepare(case)
            bare.load(config)
            bare.tensor_model_parallel_all_reduce(torch.ones(4).to("hpu"))
            profiler.record_counter(0, {"batch_size": 1})
            return profiler.profiling_trace_events.queue[-1]

    case, env = Case("Llama", 2, "safe"), {"HPU_TP_MODE": "safe", "VLLM_PROFILER_ENABLED": "true"}
    (event, _), _ = bare.on_ranks(use, checkpoint.path, 2, env, emulate=True, **runner.options(case))
    return '"batch_size": 1, "hpu_tp_collectives_issued": 1, "hpu_tp_bytes_issued": 16' in event


def choose_runner(argv):
    parser = argparse.ArgumentParser(prog="scripts/check-runner", description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path, help="of vllm-gaudi or of HabanaAI/vllm-fork")
    parser.add_argument("extension", type=Path, nargs="?", help="of vllm-hpu-extension, which the fork needs")
    arguments = parser.parse_args(argv)
    if (arguments.checkout / "vllm_gaudi").is_dir():
        return Gaudi, [arguments.checkout]
    if not (arguments.checkout / "vllm/platforms/hpu.py").is_file():
        parser.error(f"{arguments.checkout} is not a checkout of vllm-gaudi or vllm-fork: pass the top folder of one")
    if not (arguments.extension and (arguments.extension / "vllm_hpu_extension").is_dir()):
        parser.error("the fork imports vllm-hpu-extension: pass a checkout of it as the second argument")
    return Fork, [arguments.checkout, arguments.extension]


def main():
    kind, folders = choose_runner(sys.argv[1:])
    processes.prepare_environment()
    # Both runners then dequantize block FP8 in plain torch, with no Gaudi kernel.
    os.environ.update(VLLM_HPU_FORCE_CHANNEL_FP8="false", VLLM_BUILD="1.22.0.0")
    if kind is Fork:
        sys.path.remove(str(processes.PLATFORM))
        os.environ["VLLM_USE_V1"] = "0"
    sys.path[:0] = [str(folder.resolve()) for folder in folders]
    load_emulator()
    runner = kind()

    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        made = {
            (family, fp8): checkpoints.make(Path(folder, f"{family}-{fp8}"), family=family, fp8=fp8)
            for family, fp8 in {(case.family, case.fp8) for case in cases(runner.has_minimax)}
        }
        print(f"\n{checkpoints.LAYERS} layers, 2 KV heads. Launches are counted on the emulator; no Gaudi is used.")
        for case in cases(runner.has_minimax):
            try:
                error, collectives, launches = measure(runner, case, made[case.family, case.fp8])
                passed = error <= TOLERANCE
                result = (
                    f"{'ok' if passed else 'WRONG':6} error {error:.1e}, {collectives} collectives, {launches} launches"
                )
            except processes.ProcessFailedError as crash:
                passed, result = False, f"CRASH  {str(crash).splitlines()[-1]}"
                if case.mode != "off":
                    print(crash, file=sys.stderr)
            # `off` shows what the runner does alone, faults included.
            failures += not passed and case.mode != "off"
            weights = f"fp8 {case.fp8}" if case.fp8 else "fp32"
            print(f"{case.family:10} {weights:10} TP={case.tp} {case.mode:5} {case.strategy:11} {result}", flush=True)
        reached = counters_reach_the_profiler(runner, made["Llama", None])
        print(f"Counters in the extension's profiler: {'ok' if reached else 'MISSING'}")
    return 1 if failures or not reached else 0


if __name__ == "__main__":
    sys.exit(main())

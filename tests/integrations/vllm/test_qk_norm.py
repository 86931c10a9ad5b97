"""The q/k norm on the whole of vllm-gaudi, against transformers. A model's seed is its own where a test changes it."""

import dataclasses
import json
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_tp.errors import InputError
from tests.integrations.vllm.test_model_checks import assert_checked
from tools.runner.checkpoints import LAYERS, TinyModel
from tools.runner.engines import EngineSetup

WITHOUT_THE_NORMS = 2 * LAYERS + 2
FUSED = WITHOUT_THE_NORMS + LAYERS
OLMO = TinyModel("Olmo3", config=(("hidden_size", 512), ("num_attention_heads", 4)))
LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["qkv_proj"]}
DYNAMIC = "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw"


def assert_right(served, collectives):
    assert served.generate().error < 1e-4
    assert served.decode_step().collectives == collectives


def attentions(model):
    return [module for module in model.modules() if hasattr(module, "q_norm")]


def projections(checkpoint, letters):
    names = [f"model.layers.{layer}.self_attn.{letter}_proj" for layer in range(LAYERS) for letter in letters]
    return {name: checkpoint.reference.get_submodule(name) for name in names}


def test_the_split_norm(own_engine):
    assert_right(own_engine(qk_norm="split"), FUSED + LAYERS)


def add_biases(checkpoint):
    file, config = Path(checkpoint.path, "model.safetensors"), Path(checkpoint.path, "config.json")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, linear in projections(checkpoint, "qkv").items():
        weights[f"{name}.bias"] = torch.randn(linear.out_features)
        linear.bias = torch.nn.Parameter(weights[f"{name}.bias"], requires_grad=False)
    save_file(weights, file, metadata={"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_bias": True}))


def test_with_a_bias_and_more_ranks_than_kv_heads(own_engine, rig):
    """The prompts lie above the threshold, and the decode steps below it."""
    add_biases(rig.checkpoint(model := TinyModel(seed=71)))
    served = own_engine(tp=4, mode="auto", model=model, env={"HPU_TP_QK_NORM_TOKENS": "8"})
    assert_right(served, WITHOUT_THE_NORMS)
    assert "corrects the stock model's k norm" in served.status["k_norm_shards"].why

    keys = served.on_workers(
        lambda worker: [cache[0].cpu().numpy().tobytes() for cache in worker.model_runner.kv_caches]
    )
    assert [keys.index(cached) for cached in keys] == [0, 0, 2, 2]


def note_the_factors_when_memory_is_measured():
    from vllm_gaudi.v1.worker.hpu_worker import HPUWorker

    measure = HPUWorker.determine_available_memory

    def note_and_measure(worker):
        strips = [layer.qk_factor.strip0 for layer in attentions(worker.get_model())]
        worker.noted = [(strip.device.type, bool(strip.cpu().any())) for strip in strips]
        return measure(worker)

    HPUWorker.determine_available_memory = note_and_measure


def test_another_family_has_its_factors_before_the_kv_cache_is_sized(own_engine):
    served = own_engine(note_the_factors_when_memory_is_measured, model=OLMO)
    assert_right(served, WITHOUT_THE_NORMS)
    assert served.on_workers(lambda worker: worker.noted) == [[("hpu", True)] * LAYERS] * 2


def reload_all(worker, path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    worker.model_config.model = path
    with set_current_vllm_config(worker.vllm_config):
        get_model_loader(worker.load_config).load_weights(worker.get_model(), worker.model_config)


def reload_one_by_one(worker, path):
    for name, tensor in load_file(f"{path}/model.safetensors").items():
        worker.get_model().load_weights([(name, tensor)])


def test_reloaded_weights_get_new_factors_under_graphs_that_were_captured(own_engine, rig):
    served = own_engine(mode="auto")
    served.generate()
    for seed, reload in ((1, reload_all), (0, reload_one_by_one)):
        served.checkpoint = rig.checkpoint(TinyModel(seed=seed))
        served.on_workers(reload, served.checkpoint.path)
        assert_right(served, WITHOUT_THE_NORMS)


def scale_first_heads(worker):
    """Only the first rank's weights change, and through `.data`, which no version counter sees."""
    if worker.rank == 0:
        with torch.inference_mode():
            for layer in attentions(worker.get_model()):
                layer.qkv_proj.weight.data[:128].mul_(4)


def test_weights_written_in_place_get_new_factors_and_steady_steps_do_not_check(own_engine):
    served = own_engine(count_checks, mode="auto", model=TinyModel(seed=73))
    served.generate()
    served.on_workers(scale_first_heads)
    for linear in projections(served.checkpoint, "q").values():
        linear.weight[:128] *= 4

    assert served.generate().error < 1e-4
    assert served.generate().error < 1e-4
    assert served.on_workers(checks_so_far) == [2, 2], "after start-up and the write"


def count_checks():
    from hpu_tp.integrations.vllm.layer_factors import LayerFactors

    follow = LayerFactors.follow_weights
    LayerFactors.checks = []
    LayerFactors.follow_weights = lambda factors: LayerFactors.checks.append(factors) or follow(factors)


def checks_so_far(worker):
    from hpu_tp.integrations.vllm.layer_factors import LayerFactors

    return len(LayerFactors.checks)


def test_weights_reloaded_during_sleep(own_engine, rig):
    served = own_engine(lazy=False, options={"enforce_eager": True})
    served.checkpoint = rig.checkpoint(TinyModel(seed=1))
    served.call(lambda llm: llm.sleep())
    served.on_workers(reload_all, served.checkpoint.path)
    served.call(lambda llm: llm.wake_up())
    assert_right(served, WITHOUT_THE_NORMS)


def save_shard(worker, folder):
    state = {name: tensor.cpu() for name, tensor in worker.get_model().state_dict().items()}
    save_file(state, f"{folder}/model-rank-{worker.rank}-part-0.safetensors")


def assume_no_tied_weights():
    """The loader finds them by their addresses, which emulated tensors do not have."""
    from vllm.model_executor.model_loader import ShardedStateLoader

    ShardedStateLoader._filter_subtensors = staticmethod(dict)


def test_the_replicated_norm_with_shards_that_were_saved_without_it(engine, own_engine, tmp_path):
    engine(mode="off").on_workers(save_shard, str(tmp_path))
    options = {"load_format": "sharded_state", "model_weights": str(tmp_path)}
    served = own_engine(
        assume_no_tied_weights, qk_norm="replicated", options=options, env={"HPU_TP_QK_NORM_TOKENS": "0"}
    )
    assert_right(served, WITHOUT_THE_NORMS)


def use_adapter(llm, folder):
    import functools

    from vllm.lora.request import LoRARequest

    llm.generate = functools.partial(llm.generate, lora_request=LoRARequest("adapter", 1, folder))


def test_lora_on_q_and_k_takes_the_fused_norm(own_engine, rig, tmp_path):
    served, adapter = own_engine(model=TinyModel(seed=72), options=LORA), {}
    for name, linear in projections(served.checkpoint, "qk").items():
        down, up = torch.randn(8, linear.in_features) / 10, torch.randn(linear.out_features, 8) / 10
        adapter |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        linear.weight += up @ down
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    fields = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(fields))
    served.call(use_adapter, str(tmp_path))

    assert "It is not adaptive, because LoRA changes q_proj and k_proj" in served.status["qk_norm"].why
    assert_right(served, FUSED)


def clip_on_the_second_rank():
    """Only the large inputs that make and check the factor reach the limit."""
    from vllm.model_executor.layers.linear import QKVParallelLinear

    forward = QKVParallelLinear.forward
    QKVParallelLinear.forward = lambda layer, x: forward(layer, x.clamp(-10, 10) if layer.tp_rank else x)


def test_a_layer_that_disagrees_on_one_rank_makes_all_ranks_fused(own_engine):
    served = own_engine(clip_on_the_second_rank)
    assert (
        "It is not adaptive, because the factor of layer 0 differs from the layer itself"
        in served.status["qk_norm"].why
    )
    assert_right(served, FUSED)


def both_norms(model, x):
    """The first layer's q and k of this rank, from the factor and from the all-reduce, and the factor's dtype."""
    layer, found = attentions(model)[0], []
    adaptive = layer.qk_norm
    for layer.qk_norm in (adaptive, dataclasses.replace(adaptive, strategy="fused")):
        with torch.no_grad():
            found.append([part.cpu().float().tolist() for part in layer.normalised_qkv(x.to("hpu"))[:2]])
    layer.qk_norm = adaptive
    return found, layer.qk_factor.strip0.dtype


def inputs_with_large_channels():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(128, 256, generator=generator)
    x[64:].scatter_(
        1, torch.randint(256, (64, 2), generator=generator), 10 + 5 * torch.rand(64, 2, generator=generator)
    )
    return x.bfloat16()


def assert_errs_as_fused(ranks, checkpoint, dtype):
    x, attention = inputs_with_large_channels().float(), checkpoint.reference.model.layers[0].self_attn
    for part, exact in enumerate([attention.q_norm(attention.q_proj(x)), attention.k_norm(attention.k_proj(x))]):
        ours, fused = (torch.cat([torch.tensor(found[way][part]) for found, _ in ranks], 1) - exact for way in (0, 1))
        for rows in (slice(64), slice(64, None)):
            assert ours[rows].norm() <= 1.1 * fused[rows].norm() < 0.1 * exact[rows].norm()
    assert [stored for _, stored in ranks] == [dtype] * 2


def load_and_normalise(vllm_config):
    from vllm.model_executor.model_loader import get_model

    return both_norms(get_model(vllm_config=vllm_config), inputs_with_large_channels())


@pytest.mark.parametrize(
    ("fp8", "env", "dtype"),
    [
        (None, {}, torch.bfloat16),
        ("block", {}, torch.float8_e4m3fn),
        ("block", {"VLLM_HPU_FORCE_CHANNEL_FP8": "false"}, torch.bfloat16),
        ("channel", {}, torch.float8_e4m3fn),
        ("static", {}, torch.float8_e4m3fn),
    ],
)
def test_in_bf16_and_fp8_it_errs_as_little_as_the_fused_norm(rig, fp8, env, dtype):
    setup = EngineSetup(fp32=False, model=TinyModel(layers=1, fp8=fp8), env=env)
    assert_errs_as_fused(rig.on_ranks(setup, load_and_normalise)[0], rig.checkpoint(setup.model), dtype)


def test_an_fp8_factor_compiles_with_its_layer(own_engine):
    """The prompts lie above the threshold."""
    model, env = TinyModel(layers=1, fp8="block"), {"HPU_TP_QK_NORM_TOKENS": "8"}
    served = own_engine(mode="auto", lazy=False, fp32=False, model=model, env=env)
    assert served.generate(new_tokens=12).typical_error < 0.1
    assert served.decode_step().collectives == 4


def save_measurements(worker):
    from neural_compressor.torch.quantization import finalize_calibration

    finalize_calibration(worker.get_model())


def mark_host_scalars():
    """As the bridge does for good to each one that an eager op takes. Compiled code then fails on it."""
    from hpu_tp.emulator import operators

    accept = operators._accept_host_operands

    def mark_and_accept(signature, call):
        for position in call.on_host:
            call.tensors[position].is_marked = True
            operators.marking.append(signature.operator.name)
        accept(signature, call)

    operators.marking, operators._accept_host_operands = [], mark_and_accept


def marks_on_scales(worker):
    """Which of a projection's scales start-up has marked, and which ops of its factor take a tensor from the host."""
    from hpu_tp.emulator import operators

    layer = attentions(worker.get_model())[0]
    scales = {name: getattr(layer.qkv_proj, name) for name in layer.qkv_proj.scale_members}
    assert all(scale.is_cpu for scale in scales.values()) and operators.marking
    marks = {name: hasattr(scale, "is_marked") for name, scale in scales.items()}
    with torch.inference_mode():
        rounded = layer.rounding(layer.qkv_proj, inputs_with_large_channels().to("hpu"))
        operators.marking.clear()
        layer.qk_factor(*rounded)
    return marks, operators.marking


def test_intel_neural_compressor_calibrates_and_then_quantizes(own_engine, tmp_path):
    def start(name, fp8="block", prepare=None, lazy=True, **fields):
        linears = {"types": ["QKVParallelLinear", "RowParallelLinear"], "names": []}
        common = {"observer": "maxabs", "allowlist": linears, "dump_stats_path": str(tmp_path / "measured/inc")}
        (tmp_path / name).write_text(json.dumps(common | fields))
        env = {"QUANT_CONFIG": str(tmp_path / name), "VLLM_HPU_FORCE_CHANNEL_FP8": "false"}
        options = {} if lazy else {"enforce_eager": True}
        return own_engine(prepare, lazy=lazy, fp32=False, model=TinyModel(fp8=fp8), env=env, options=options)

    calibrating = start("measure.json", mode="MEASURE")
    calibrating.generate()
    calibrating.on_workers(save_measurements)
    (measured,) = (tmp_path / "measured").glob("*_0_2.json")
    largest = json.loads(measured.read_text())["Nodes"]["model.layers.0.self_attn.qkv_proj"]["inputs"]
    assert 1 < torch.tensor(largest).item() < 10, "the inputs that make the factor are far larger than real ones"

    for served in (
        start("fixed.json", mode="QUANTIZE", scale_method="maxabs_hw"),
        start(
            "dynamic.json", None, mode="QUANTIZE", scale_method=DYNAMIC, dynamic_quantization=True, scale_format="CONST"
        ),
    ):
        assert served.decode_step().collectives == WITHOUT_THE_NORMS
        assert served.generate().typical_error < 0.1
        ranks = served.on_workers(lambda worker: both_norms(worker.get_model(), inputs_with_large_channels()))
        assert_errs_as_fused(ranks, served.checkpoint, torch.float8_e4m3fn)
        assert_checked(served.status)

    # Outside lazy mode the scales stay on the host.
    served = start("patched.json", prepare=mark_host_scalars, lazy=False, mode="QUANTIZE", scale_method="maxabs_hw")
    assert served.on_workers(marks_on_scales) == [({"scale_input": False, "scale_weight": False}, [])] * 2
    assert "The q/k norm is adaptive" in served.status["qk_norm"].why
    assert served.generate().typical_error < 0.1


def outcomes_of_odd_models(vllm_config):
    """Whether each model keeps its own attention class, or why it is refused."""
    from unittest.mock import patch

    from vllm.config import LoRAConfig
    from vllm.model_executor.model_loader import get_model
    from vllm_gaudi.models.minimax_m2 import HpuMiniMaxM2Attention as Stock

    build, forward = Stock.__init__, Stock.forward

    def gated(self, positions, hidden_states):
        return forward(self, positions, hidden_states).sigmoid()

    def without_head_count_on_one_rank(self, **arguments):
        build(self, **arguments)
        if self.qkv_proj.tp_rank:
            del self.total_num_heads

    def with_own_epsilon(self, **arguments):
        build(self, **arguments | {"rms_norm_eps": 1e-5 if ".0." in arguments["prefix"] else 1e-6})

    outcomes = []
    for oddity in (
        patch.object(Stock, "forward", gated),
        patch.object(Stock, "__init__", without_head_count_on_one_rank),
        patch.object(Stock, "__init__", with_own_epsilon),
        patch.object(vllm_config, "lora_config", LoRAConfig()),
        patch.object(vllm_config, "lora_config", LoRAConfig(target_modules=["o_proj"])),
        patch.dict("os.environ", QUANT_CONFIG="later.json"),
    ):
        vllm_config.compilation_config.static_forward_context.clear()
        try:
            with oddity:
                layer = attentions(get_model(vllm_config=vllm_config))[0]
            outcomes.append("stock" if type(layer) is Stock else layer.qk_norm.strategy)
        except InputError as error:
            outcomes.append(str(error))
    return outcomes


def test_where_the_norm_cannot_apply_only_replicated_refuses(rig):
    reasons = [
        "HpuMiniMaxM2Attention.forward does more than the plain maths",
        "on rank 1, HpuMiniMaxM2Attention has no total_num_heads",
        "its attention layers are not all alike",
        "LoRA changes q_proj and k_proj for each request",
        None,
        "a runner that the plugin does not know may quantize the weights later (QUANT_CONFIG)",
    ]
    ranks, log = rig.on_ranks(EngineSetup(), outcomes_of_odd_models)
    assert ranks == [["stock", "stock", "stock", "fused", "adaptive", "fused"]] * 2
    assert all(reason in log for reason in filter(None, reasons))

    refusal = "HPU_TP_QK_NORM=replicated cannot apply, because {}: use adaptive or fused"
    ranks, _ = rig.on_ranks(EngineSetup(qk_norm="replicated"), outcomes_of_odd_models)
    assert ranks == [[refusal.format(reason) if reason else "replicated" for reason in reasons]] * 2


def leave_3_mib_for_the_factors_and_the_cache():
    """The emulator's own figure does not fall as memory is taken."""
    from hpu_tp.models.qk_factor import QkFactor

    factors, build = weakref.WeakSet(), QkFactor.__init__
    QkFactor.__init__ = lambda factor, *args, **options: build(factor, *args, **options) or factors.add(factor)
    torch.hpu.mem_get_info = lambda: (3 * 2**20 - sum(factor.nbytes for factor in factors), 2**30)


def test_where_the_kv_cache_needs_the_factors_memory_the_server_starts_with_the_fused_norm(own_engine):
    """The longest request and the padding take 1.9 MiB, and the cache gets 81% of what is free."""
    options = {"num_gpu_blocks_override": None, "gpu_memory_utilization": 0.9}
    served = own_engine(leave_3_mib_for_the_factors_and_the_cache, options=options)
    assert "It is not adaptive, because the KV cache needs the 0.9 MiB" in served.status["qk_norm"].why
    assert_right(served, FUSED)

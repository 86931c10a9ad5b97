"""The speed-ups of MoE layers: stacked experts, their overload, and the router of one group."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tools.runner.checkpoints import PROMPTS, TinyModel

EXPERTS = 16
STACKED = {"lazy": False, "env": {"HPU_TP_EXPERTS": "stacked"}}


def one_layer(**fields):
    return TinyModel(layers=1, config=(("num_local_experts", EXPERTS),), **fields)


def moe_layers(worker):
    return [module for module in worker.get_model().modules() if hasattr(module, "moe_op")]


def unstack_all(worker):
    from hpu_tp.integrations.vllm.speedups.stacked_experts import unstack

    for layer in moe_layers(worker):
        unstack(layer)


def note_counts(worker, key):
    """From now on `worker.noted` has the emulator's count for each step, and for each call of the first layer."""
    from hpu_tp.emulator import COUNTS

    def noting(function, counts):
        def noted(*args, **kwargs):
            before = COUNTS[key]
            result = function(*args, **kwargs)
            counts.append(COUNTS[key] - before)
            return result

        return noted

    steps, layers = worker.noted = [], []
    layer = worker.get_model().model.layers[0]
    layer.forward = noting(layer.forward, layers)
    worker.model_runner._execute_model_generic = noting(worker.model_runner._execute_model_generic, steps)


def last_counts(served):
    served.generate(PROMPTS[:1], new_tokens=3)
    return served.on_workers(lambda worker: [counts[-1] for counts in worker.noted])[0]


def test_stacked_fp8_experts_give_the_same_bits_from_inputs_that_do_not_grow_with_them(own_engine):
    served = own_engine(**STACKED, qk_norm="fused", fp32=False, model=one_layer(fp8="block"))
    served.on_workers(note_counts, "inputs")
    stacked, (step, layer) = served.generate(PROMPTS[:1], new_tokens=3), last_counts(served)
    served.on_workers(unstack_all)
    listed, (listed_step, _) = served.generate(PROMPTS[:1], new_tokens=3), last_counts(served)

    assert served.status["stacked_experts"].on
    assert torch.equal(stacked.logprobs, listed.logprobs)
    assert listed_step - step == 4 * EXPERTS - 4
    assert step + 61 * layer <= 2000


def reload(worker, path, process):
    from vllm.config import set_current_vllm_config

    model = worker.get_model()
    # vLLM's loaders go by names, into which torch.compile has put its own.
    children = [(owner, *child) for owner in model.modules() for child in owner.named_children()]
    compiled = [(owner, name, child) for owner, name, child in children if "_orig_mod" in child._modules]
    with contextlib.ExitStack() as unwrapped, set_current_vllm_config(worker.vllm_config):
        for owner, name, child in compiled:
            unwrapped.enter_context(mock.patch.dict(owner._modules, {name: child._orig_mod}))
        model.load_weights(load_file(f"{path}/model.safetensors").items())
        for layer in moe_layers(worker) if process else ():
            layer.quant_method.process_weights_after_loading(layer)


def device_memory_of_experts(worker):
    """The buffers that anything in the MoE layers holds, by size."""
    from hpu_tp.emulator.tensors import lazy_of

    modules = [module for layer in moe_layers(worker) for module in layer.modules()]
    held = torch.utils._pytree.tree_leaves([vars(module) for module in modules])
    buffers = {lazy_of(x).root.buffer for x in held if isinstance(x, torch.Tensor) and x.device.type == "hpu"}
    return sorted(buffer.shape for buffer in buffers if len(buffer.shape) > 1)


def are_stacked(worker):
    return all(type(layer.moe_op).__name__.startswith("Stacked") for layer in moe_layers(worker))


def test_stacked_experts_follow_reloads_and_sleep_with_one_copy_of_each_weight(own_engine, rig):
    served = own_engine(**STACKED, tp=1, model=one_layer())
    one_copy = [[(EXPERTS, 128, 256), (EXPERTS, 256, 64)]]

    def reload_with(seed, process=False):
        served.checkpoint = rig.checkpoint(one_layer(seed=seed))
        served.on_workers(reload, served.checkpoint.path, process)

    def assert_right():
        assert served.generate(PROMPTS[:1], new_tokens=1).error < 1e-4
        assert served.on_workers(are_stacked) == [True]
        assert served.on_workers(device_memory_of_experts) == one_copy

    assert_right()
    reload_with(seed=1)
    assert_right()
    served.call(lambda llm: llm.sleep())
    assert served.on_workers(device_memory_of_experts) == [[]]
    reload_with(seed=0)
    served.call(lambda llm: llm.wake_up())
    assert_right()
    reload_with(seed=1, process=True)
    assert_right()


def run_part(worker, part_name, stage, **settings):
    """Why a new instance of the part declines at that stage, or None."""
    from hpu_tp.integrations.vllm.hook_points import DeclinedError
    from hpu_tp.integrations.vllm.plugin import PARTS
    from hpu_tp.settings import Settings

    (part,) = (part for part in PARTS if part.name == part_name)
    try:
        getattr(part(Settings(**settings), worker.get_model(), worker.vllm_config, worker.model_runner), stage)()
    except DeclinedError as error:
        return str(error)
    return None


def choose(worker, form, faults):
    with mock.patch.dict(os.environ, HPU_EMULATOR_FAULTS=faults):
        reason = run_part(worker, "stacked_experts", "after_wrapping", experts=form)
    if stacked := are_stacked(worker):
        unstack_all(worker)
    return stacked, reason


@pytest.mark.parametrize(
    ("form", "faults", "reason"),
    [
        ("trial", "slow_experts=listed", None),
        ("trial", "slow_experts=stacked", "one layer's experts took"),
        ("trial", "slow_experts=listed wrong_experts=stacked", "other bits"),
        ("trial", "slow_experts=listed wrong_experts=listed", "other bits"),
        ("stacked", "wrong_experts=stacked", "other bits"),
        ("stacked", "slow_experts=stacked", None),
    ],
)
def test_all_ranks_take_the_stacked_form_only_if_it_is_right_and_in_a_trial_faster(engine, form, faults, reason):
    for stacked, given in engine(mode="safe", lazy=False).on_workers(choose, form, faults):
        assert stacked == (reason is None)
        assert reason in given if reason else given is None


def choose_with_other_lists(worker):
    """As a release might that keeps something else in its lists than the layer's own weights."""
    op = moe_layers(worker)[-1].moe_op
    if worker.rank == 1:
        op._cached_w2_views = (*op._cached_w2_views[:-1], op._cached_w2_views[-1] * 2)
    return choose(worker, "stacked", "")


def test_lists_that_are_not_the_stacked_weights_stay(engine):
    for stacked, reason in engine(mode="safe", lazy=False).on_workers(choose_with_other_lists):
        assert not stacked
        assert reason.startswith("the experts' lists do not hold")


def choose_with_a_broken_compiler(worker):
    def broken_backend(graph, inputs):
        if "unbind" in graph.code:
            raise RuntimeError("synStatus 26")
        return graph

    with mock.patch.object(worker.model_runner.compile_config, "get_compile_args", lambda: {"backend": broken_backend}):
        return choose(worker, "stacked", "")


def test_a_compiler_that_fails_on_the_stacked_form_leaves_the_lists(engine):
    for stacked, reason in engine(mode="safe", lazy=False).on_workers(choose_with_a_broken_compiler):
        assert not stacked
        assert "BackendCompilerFailed" in reason


def test_safe_keeps_the_lists_and_auto_tries_both(engine):
    assert "HPU_TP_EXPERTS is listed" in engine(mode="safe", lazy=False).status["stacked_experts"].why
    assert "µs stacked" in engine(mode="auto", lazy=False).status["stacked_experts"].why


def with_per_tensor_scales(worker):
    """vllm-gaudi spreads such scales into tensors of their own, so no parameter has them stacked."""
    from vllm_gaudi.extension.ops import fp8_channel_moe_prepare_weights

    from hpu_tp.integrations.vllm.speedups.expert_calls import sample_call
    from hpu_tp.integrations.vllm.speedups.stacked_experts import stack

    (layer,) = moe_layers(worker)
    layer.w13_weight_scale_inv = torch.nn.Parameter(torch.rand(EXPERTS, 2).to("hpu"), requires_grad=False)
    layer.w2_weight_scale_inv = torch.nn.Parameter(torch.rand(EXPERTS).to("hpu"), requires_grad=False)
    fp8_channel_moe_prepare_weights(layer).moe_op._cache_weight_lists()
    listed = layer.moe_op(*sample_call(layer)).tolist()
    stack(layer)
    return listed, layer.moe_op(*sample_call(layer)).tolist()


def waits_of_the_experts(worker):
    """With the plugin, and then with torch's own search."""
    from hpu_tp.emulator import COUNTS
    from hpu_tp.integrations.vllm.speedups.expert_calls import sample_call

    (layer,) = moe_layers(worker)
    packet = torch.ops.hpu.mixture_of_experts

    def run():
        arguments, before = sample_call(layer), COUNTS["blocking_reads"]
        result = layer.moe_op(*arguments)
        return COUNTS["blocking_reads"] > before, result.tolist()

    ours = run()
    with mock.patch.object(packet, "_op", packet._op.search):
        return ours, run()


def inputs_of_the_experts(worker):
    from hpu_tp.emulator import COUNTS
    from hpu_tp.integrations.vllm.speedups.expert_calls import sample_call

    (layer,) = moe_layers(worker)
    arguments, before = sample_call(layer), COUNTS["inputs"]
    layer.moe_op(*arguments).cpu()
    return COUNTS["inputs"] - before


def test_lazy_fp8_experts_do_not_wait_and_are_stacked_already(own_engine):
    served = own_engine(tp=1, fp32=False, model=one_layer(fp8="block"), env={"HPU_TP_EXPERTS": "stacked"})
    (((ours_wait, ours), (stocks_wait, stocks)),) = served.on_workers(waits_of_the_experts)

    assert served.status["expert_overload"].on
    assert (ours_wait, stocks_wait) == (False, True)
    assert ours == stocks
    assert "a lazy graph takes the stacked tensors already" in served.status["stacked_experts"].why
    assert served.on_workers(inputs_of_the_experts) == [3 + 4]  # The call's arguments, and four stacked tensors.
    ((listed, stacked),) = served.on_workers(with_per_tensor_scales)
    assert listed == stacked


def with_the_overload_named(worker):
    """As later releases call it."""
    (layer,) = moe_layers(worker)
    packet = torch.ops.hpu.mixture_of_experts
    forward = layer.moe_op.forward

    def naming(*arguments):
        with mock.patch.object(packet, "_op", packet.fp8_fused_weights_dynamic):
            return forward(*arguments)

    with mock.patch.object(layer.moe_op, "forward", naming):
        return run_part(worker, "expert_overload", "after_loading")


def test_the_wait_costs_each_replay_a_launch_unless_the_experts_name_their_overload(own_engine):
    served, ours = (own_engine(mode=mode, tp=1, fp32=False, model=one_layer(fp8="block")) for mode in ("off", "safe"))

    assert served.decode_step().launches == ours.decode_step().launches + 1
    assert served.on_workers(with_the_overload_named) == ["these experts do not wait for the device"]


def routed_both_ways(worker, changes):
    """The top-k ops and the results of the plugin's router, and then of vllm-gaudi's."""
    from vllm_gaudi.ops.hpu_fused_moe import select_experts_from_routed

    layer = moe_layers(worker)[0]
    hidden, logits = torch.zeros(5, 256).to("hpu"), torch.randn(5, 8).to("hpu")
    ops = []

    class NoteOps(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            ops.append(function.__name__)
            return function(*args, **(kwargs or {}))

    def run(**fields):
        ops.clear()
        with mock.patch.dict(vars(layer), **changes, **fields), NoteOps():
            results = select_experts_from_routed(layer, hidden, logits)
        return ops.count("topk"), [result.tolist() for result in results]

    return run(), run(hpu_tp_one_group=False)


@pytest.mark.parametrize(
    ("changes", "stocks_topks"),
    [
        ({}, 3),
        ({"e_score_correction_bias": None, "scoring_func": "softmax"}, 2),
        ({"renormalize": False, "routed_scaling_factor": 2.5}, 3),
    ],
)
def test_a_router_of_one_group_takes_one_top_k_for_the_same_result(engine, changes, stocks_topks):
    for (our_topks, ours), (topks, stocks) in engine(mode="safe").on_workers(routed_both_ways, changes):
        assert (our_topks, topks) == (1, stocks_topks)
        assert ours == stocks


def with_another_router(worker):
    from vllm_gaudi.ops import hpu_fused_moe

    stock = hpu_fused_moe.select_experts_from_routed

    def halving(layer, hidden_states, router_logits):
        return stock(layer, hidden_states, router_logits / 2)

    with mock.patch.object(hpu_fused_moe, "select_experts_from_routed", halving):
        return run_part(worker, "one_group_router", "after_loading")


def test_a_router_that_does_something_else_is_left_alone(engine):
    for reason in engine(mode="off").on_workers(with_another_router):
        assert "gave other results" in reason

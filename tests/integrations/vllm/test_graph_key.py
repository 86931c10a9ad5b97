"""HPU graphs keyed without the bridge's walk over the KV cache."""

import gc
import weakref
from unittest import mock

import torch

from tools.runner.checkpoints import LAYERS


def cache_tensors_walked(llm):
    """How many the bridge meets in one warm step."""
    from vllm import SamplingParams

    def watch(worker):
        graphs = torch.hpu.graphs
        spies = {name: mock.Mock(wraps=vars(graphs)[name]) for name in ("input_hash", "get_user_input_tensor_list")}
        worker.model_runner.watched = spies, mock.patch.multiple(graphs, **spies)
        worker.model_runner.watched[1].start()

    def count(worker):
        spies, patch = vars(worker.model_runner).pop("watched")
        patch.stop()
        cache = {id(tensor) for layer in worker.model_runner.kv_caches for tensor in layer if tensor is not None}
        return sum(id(call.args[0]) in cache for spy in spies.values() for call in spy.call_args_list)

    def step():
        llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(temperature=0, max_tokens=1, detokenize=False))

    step()
    llm.collective_rpc(watch)
    step()
    return llm.collective_rpc(count)


def test_the_bridge_meets_no_cache_tensor_in_a_warm_step(engine):
    assert engine(mode="off").call(cache_tensors_walked) == [2 * 2 * LAYERS] * 2
    assert engine(mode="safe").call(cache_tensors_walked) == [0] * 2


def follow_changes(worker):
    from hpu_tp.integrations.vllm.speedups.graph_key import KvWalk

    def new(size=2):
        return torch.ones(size, device="hpu")

    def agrees():
        ours, graphs = walk(caches), torch.hpu.graphs
        listed = [list(map(id, graphs.get_user_input_tensor_list(each, ()))) for each in (ours, caches)]
        return graphs.input_hash(ours) == graphs.input_hash(caches) and listed[0] == listed[1] and ours == caches

    walk, caches = KvWalk(), [(new(), new(), None, None), (new(), new(), new(), (new(), new()))]
    results = [agrees(), agrees()]
    for size in range(3, 30):  # A new tensor often gets the address of the one that was just freed.
        caches[0] = None
        caches[0] = (new(size), None)
        results.append(agrees())
    caches.reverse()
    results.append(agrees())
    caches.append([new()])
    results.append(agrees())
    discarded = weakref.ref(caches[0][0])
    caches.clear()
    gc.collect()
    return all(results), discarded() is None


def test_the_key_and_the_inputs_follow_any_change_and_no_cache_is_kept_alive(engine):
    assert engine().on_workers(follow_changes) == [(True, True)] * 2

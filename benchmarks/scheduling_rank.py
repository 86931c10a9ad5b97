"""One rank of benchmarks/scheduling.py. Ranks 0 and 1 share a host, as do 2 and 3."""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hpu_tp import Communicator, ParameterBroadcast, Settings
from hpu_tp.tracing.groups import intercept_collectives

Forms = dict[str, Callable[[], object]]
MIB = 2**20


class Bench:
    def __init__(self, group: dist.ProcessGroup, rounds: int) -> None:
        self.group, self.rounds = group, rounds

    def comm(self, **settings: Any) -> Communicator:
        return Communicator(self.group, Settings(**settings))

    def compare(self, title: str, forms: Forms, calls: int = 1, parts: Forms | None = None) -> dict[str, float]:
        """Prints each form against the first. `parts` are timed in the same rounds, and not compared."""
        timed = forms | (parts or {})
        times = torch.zeros(len(timed), self.rounds + 2)
        for turn in range(self.rounds + 2):
            for shift in range(len(timed)):  # No form always follows the same one.
                index = (turn + shift) % len(timed)
                form = list(timed.values())[index]
                dist.barrier(self.group)
                start = time.perf_counter()
                for _ in range(calls):
                    form()
                times[index, turn] = (time.perf_counter() - start) / calls * 1000
        dist.all_reduce(times, dist.ReduceOp.MAX, self.group)
        self.say(f"  {title}")
        medians: dict[str, float] = {}
        for name, row in zip(timed, times[:, 2:].tolist(), strict=True):  # Two rounds warm up.
            low, medians[name], high = statistics.quantiles(row * 2, n=4, method="inclusive")
            gain = f"{next(iter(medians.values())) / medians[name]:5.2f}x" if name in forms else ""
            self.say(f"    {name:30}{medians[name]:9.2f}  {f'({low:.2f} to {high:.2f})':22}{gain}")
        return medians

    def say_hidden(self, medians: dict[str, float], serial: str, overlapped: str, *parts: str) -> None:
        hideable = min(medians[part] for part in parts)
        share = (medians[serial] - medians[overlapped]) / hideable
        self.say(f"    {overlapped} hides {share:.0%} of the {hideable:.1f} ms that can be hidden")

    def say(self, text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)


def grouped(bench: Bench) -> None:
    plain, comm = bench.comm(mode="off"), bench.comm()
    tensors = [torch.randn(16, 3072).bfloat16(), torch.randint(256, (16, 8)), torch.rand(16, 8).bfloat16()]
    forms: Forms = {
        "one by one": lambda: plain.all_gather_many(tensors),
        "grouped": lambda: comm.all_gather_many(tensors),
    }
    bench.compare("all_gather_many: the dispatch of 16 tokens, 2 ranks", forms, calls=10)
    sums = [torch.zeros(256) for _ in range(8)]
    forms = {"one by one": lambda: list(map(plain.all_reduce, sums)), "grouped": lambda: comm.all_reduce_many(sums)}
    bench.compare("all_reduce_many: 8 tensors of 1 KiB, 2 ranks", forms, calls=5)


def step_metadata() -> dict[str, Any]:
    """The fields of a decode step of 32 sequences in vLLM's Gaudi fork."""
    values: dict[str, Any] = {
        name: torch.randint(1000, (32, 1)) for name in ("input_tokens", "input_positions", "slot_mapping")
    }
    values |= {name: torch.randint(1000, (256,), dtype=torch.int32) for name in ("block_list", "block_groups")}
    values |= {"block_usage": torch.rand(256).bfloat16(), "selected_token_indices": torch.arange(32)}
    values |= dict.fromkeys(["lora_mapping", "multi_modal_kwargs", "attn_bias", "seq_lens_tensor", "block_mapping"])
    return values | {"lora_ids": [0] * 32, "lora_requests": set(), "real_batch_size": 32, "is_prompt": False}


def per_tensor(values: dict[str, Any], src: int, group: dist.ProcessGroup) -> dict[str, Any]:
    """As vLLM does without its queue: a pickled description, and then all the tensors, each in its own broadcast."""
    sends, described = group.rank() == src, [None]
    if sends:
        described = [{name: (x.shape, x.dtype) if torch.is_tensor(x) else x for name, x in values.items()}]
    dist.broadcast_object_list(described, group=group, group_src=src)
    if not sends:
        values = {name: torch.empty(x[0], dtype=x[1]) if type(x) is tuple else x for name, x in described[0].items()}
    tensors = filter(torch.is_tensor, values.values())
    for work in [dist.broadcast(x, group=group, group_src=src, async_op=True) for x in tensors]:
        work.wait()
    return values


def metadata(bench: Bench) -> None:
    values = step_metadata()

    def there_and_back(send: Callable[[dict[str, Any], int], object]) -> Callable[[], object]:
        return lambda: [send(values, src) for src in (0, 1)]

    routes = ["gloo", *(["queue"] if importlib.util.find_spec("zmq") else []), "auto"]
    comms = {route: bench.comm(broadcast=route) for route in routes}
    forms = {"per tensor": there_and_back(lambda values, src: per_tensor(values, src, bench.group))}
    forms |= {route: there_and_back(comm.broadcast_dict) for route, comm in comms.items()}
    bench.compare("broadcast_dict: a decode step's 7 tensors and 9 values, there and back, 2 ranks", forms, calls=10)
    bench.say(f"    auto chose {comms['auto'].routes.name}")


def wire(bench: Bench, shrink: int) -> None:
    x = torch.zeros(8 * MIB // 4 // shrink)
    forms: Forms = {}
    for name in ("native", "bf16"):
        sender, sent = bench.comm(wire=name).activations, []
        with intercept_collectives(lambda call, issue: (sent.append(call.inputs[0].nbytes), issue())[1]):  # noqa: B023
            sender.all_reduce(x)
        forms[f"{name}, {sum(sent):,} bytes"] = lambda sender=sender: sender.all_reduce(x)
    bench.compare("wire precision: all_reduce of fp32, 2 ranks", forms)


def parameters(bench: Bench, shrink: int) -> None:
    width = max(1, 724 // shrink)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(16)))
    owners = {parameter: number % 2 for number, parameter in enumerate(model.parameters())}
    plain = ParameterBroadcast(model, bench.comm(mode="off"), owners)
    broadcast = ParameterBroadcast(model, bench.comm(bucket_bytes=2 * MIB), owners)
    x = torch.randn(384, width)
    forms: Forms = {
        "blocking, per parameter": lambda: (plain.start(), model(x)),
        "blocking, in buckets": lambda: (broadcast.start(), broadcast.wait(), model(x)),
        "overlapped": lambda: (broadcast.start(), model(x)),
    }
    parts: Forms = {"broadcast alone": lambda: (broadcast.start(), broadcast.wait()), "forward alone": lambda: model(x)}
    size = sum(parameter.nbytes for parameter in owners) / MIB
    medians = bench.compare(f"ParameterBroadcast and a forward pass: {size:.0f} MiB, 2 ranks", forms, parts=parts)
    bench.say_hidden(medians, "blocking, in buckets", "overlapped", *parts)


def crossing(bench: Bench, ep: Communicator, tp: Communicator, nbytes: int) -> None:
    x = torch.zeros(2, nbytes // 4, dtype=torch.bfloat16)
    forms: Forms = {"serial": lambda: tp.all_gather(ep.all_to_all(x), 0)}
    forms |= {f"{k} chunks": lambda k=k: ep.all_to_all_then_all_gather(x, tp, 0, k) for k in (4, 8)}
    parts: Forms = {"all-to-all alone": lambda: ep.all_to_all(x), "all-gather alone": lambda: tp.all_gather(x, 0)}
    medians = bench.compare(f"all_to_all_then_all_gather: {nbytes / MIB:.3g} MiB, 4 ranks", forms, parts=parts)
    for name in list(forms)[1:]:
        bench.say_hidden(medians, "serial", name, *parts)


@torch.no_grad()
def measure(rounds: int, shrink: int, one_host: bool) -> None:
    tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    ep, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    if dist.get_rank() % 2 == 0:  # The other two sleep in the barrier meanwhile.
        pair = Bench(ep, rounds)
        if one_host:
            grouped(pair)
            metadata(pair)
        wire(pair, shrink)
        parameters(pair, shrink)
    dist.barrier()
    comms = Communicator(ep), Communicator(tp)
    for nbytes in (MIB, 16 * MIB):
        crossing(Bench(dist.group.WORLD, rounds), *comms, nbytes // shrink)


if __name__ == "__main__":
    rank, size, store, rounds, shrink, one_host = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=600), world_size=int(size), rank=int(rank))
    measure(int(rounds), int(shrink), one_host == "1")
    dist.destroy_process_group()

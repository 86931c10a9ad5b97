"""Broadcasts a model's parameters in the background, and waits for each bucket where it is first used."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpu_tp import bridge
from hpu_tp.collectives import dtypes
from hpu_tp.collectives.communicator import Communicator
from hpu_tp.collectives.operands import joined
from hpu_tp.collectives.scheduling import first_use
from hpu_tp.collectives.transport import has_peers
from hpu_tp.errors import HpuTpError, InputError

_MOST_REORDERINGS = 4  # After these the order of the buckets is fixed, since new buckets mean new compilations.


class _Transfer:
    """A bucket on its way. Its watched parameters keep it alive, so it must not refer to them.

    `values` reach their memory without counting as a use. A receiver gets them in `staged`, unless a lone one is
    written directly.
    """

    def __init__(self, work: dist.Work, values: list[Tensor], staged: Tensor | None) -> None:
        self._work: dist.Work | None = work
        self._values = values
        self._staged = staged
        # A replay runs no Python, and a wait inside a capture would be repeated by every replay.
        self._graph_hook = contextlib.ExitStack()
        self._graph_hook.enter_context(bridge.intercept_graphs(functools.partial(_before_graph, weakref.ref(self))))
        self._if_abandoned = weakref.finalize(self, _abandon, work, self._graph_hook)

    def finish(self) -> None:
        if self._work is None:
            return
        self._work.wait()
        first_use.unguard(self)
        if self._staged is not None:
            start = 0
            for value in self._values:
                # The first use may come in any grad mode, and inside a transform that forbids this write.
                with torch.inference_mode(value.is_inference()), torch._C._DisableFuncTorch():
                    value.copy_(self._staged[start : start + value.numel()].view(value.shape))
                start += value.numel()
        self._work = None
        self._staged = None
        self._values = []
        self._if_abandoned.detach()
        self._graph_hook.close()


def _before_graph(reference: weakref.ref[_Transfer], action: str, graph: object) -> None:
    if (transfer := reference()) is not None:
        transfer.finish()


def _abandon(work: dist.Work, graph_hook: contextlib.ExitStack) -> None:
    """Peers may still need this rank, although it drops its model or ends."""
    with graph_hook, contextlib.suppress(RuntimeError):
        work.wait()


def _on_use(used: dict[int, None], number: int, transfer: _Transfer | None) -> None:
    used[number] = None
    if transfer is not None:
        transfer.finish()


def _by_name(model: nn.Module, owners: Mapping[Tensor, int]) -> dict[str, int]:
    if not owners.keys() <= set(model.parameters()):
        raise InputError("`owners` names a tensor that is not a parameter of the model: pass the model that has it")
    return {name: owners[x] for name, x in model.named_parameters(remove_duplicate=False) if x in owners}


class ParameterBroadcast:
    """Sends each parameter from its owner to the group's other ranks, which must hold replicas and not TP shards.

    `owners` is one rank of the group, or a rank for each parameter that is to be sent. Make it on all ranks.
    """

    def __init__(self, model: nn.Module, comm: Communicator, owners: int | Mapping[Tensor, int] = 0) -> None:
        self._model = model
        self._comm = comm
        self._owner_of_name = owners if isinstance(owners, int) else _by_name(model, owners)
        given = {owners} if isinstance(owners, int) else set(owners.values())
        if strangers := {owner for owner in given if owner not in range(comm.size)}:
            raise InputError(f"owner {strangers.pop()} is not a rank of this group: use 0 to {comm.size - 1}")
        self._owners, self._layout = self._present_parameters()
        self._overlaps = comm.transport.overlaps and comm.size > 1
        self._transfers: dict[Tensor, _Transfer] = {}
        self._order: list[int] = []
        self._used: dict[int, None] = {}
        self._reorderings_left = _MOST_REORDERINGS
        self._watcher = object()  # Not `self`, which would keep a model that is never used again in memory.
        if self._overlaps:
            self._watch_all()

    @classmethod
    def after_steps_of(cls, optimizer: Any, model: nn.Module) -> "ParameterBroadcast":
        """Makes a ZeroRedundancyOptimizer's `step` start this broadcast in place of its blocking one."""
        if not all(hasattr(optimizer, name) for name in ("_sync_params", "_param_to_rank", "process_group")):
            raise InputError(
                f"a {type(optimizer).__name__} is not a ZeroRedundancyOptimizer that hpu_tp knows: "
                "make a ParameterBroadcast with `owners`, and call start() after each step"
            )
        if optimizer.parameters_as_bucket_view or optimizer._overlap_with_ddp:
            raise InputError("turn off the optimizer's parameters_as_bucket_view and overlap_with_ddp")
        broadcast = cls(model, Communicator(optimizer.process_group), dict(optimizer._param_to_rank))

        def start_unless_regrouped() -> None:
            if sum(parameter.numel() > 0 for parameter in optimizer._param_to_rank) != len(broadcast._owners):
                raise InputError("the optimizer has gained parameters: call after_steps_of again after add_param_group")
            broadcast.start()

        optimizer._sync_params = start_unless_regrouped
        optimizer.register_step_pre_hook(lambda *arguments: broadcast.wait())
        return broadcast

    def start(self) -> None:
        """Call it on all ranks, once the owners hold the new values. Any later use of a parameter sees those."""
        self.wait()
        self._agree()
        if not self._overlaps:
            for parameter, owner in self._owners.items():
                with torch.inference_mode(parameter.is_inference()):
                    self._comm.broadcast(parameter.detach(), owner)
            return
        bridge.mark_step()  # The optimizer wrote in place, and a lone parameter is sent from where it lies.
        parameters = list(self._owners)
        ordered = [parameters[number] for number in dict.fromkeys([*self._order, *range(len(parameters))])]
        exposed = list(filter(first_use.has_host_alias, parameters))
        transfers = {self._send(bucket): bucket for bucket in self._bucketed(ordered)}
        self._transfers = {parameter: transfer for transfer, own in transfers.items() for parameter in own}
        first_use.guard(transfers)
        self._model.register_forward_hook(first_use.finish_guarded)
        for parameter in exposed:
            self._transfers[parameter].finish()
        self._watch_all()

    def wait(self) -> None:
        """Finishes every bucket. Only raw device addresses need it, and older views on other threads."""
        for transfer in self._transfers.values():
            transfer.finish()
        self._transfers.clear()
        first_use.release(self._model)
        for parameter in self._owners:
            first_use.unwatch(parameter, self._watcher)

    def _present_parameters(self) -> tuple[dict[Tensor, int], int]:
        """Their owners, and a checksum of what they look like. Loading may have replaced the parameters of a name."""
        owners: dict[Tensor, int] = {}
        layout = []
        for name, parameter in self._model.named_parameters():
            owner = self._owner_of_name if isinstance(self._owner_of_name, int) else self._owner_of_name.get(name)
            if owner is not None and parameter.numel():
                owners[parameter] = owner
                layout.append((parameter.shape, parameter.dtype, parameter.device.type, owner))
        return owners, zlib.crc32(repr(layout).encode())

    def _watch_all(self) -> None:
        for number, parameter in enumerate(self._owners):
            on_use = functools.partial(_on_use, self._used, number, self._transfers.get(parameter))
            first_use.watch(parameter, self._watcher, on_use)

    def _agree(self) -> None:
        """Rank 0's order holds for all: other ranks may have taken other branches, or not yet run the model."""
        self._owners, layout = self._present_parameters()
        if layout != self._layout:
            self._layout = layout
            self._order = []
            self._reorderings_left = _MOST_REORDERINGS
            self._used.clear()
        own = {"layout": layout, "used": list(self._used) if self._reorderings_left else []}
        told: dict[str, Any] = self._comm.broadcast_dict(own) if has_peers(self._comm.group) else own
        self._used.clear()
        if told["layout"] != layout:
            raise HpuTpError(
                f"the parameters of rank {self._comm.rank} differ from rank 0's in number, shape, dtype, device or "
                "owner: give every rank a replica of the model, and replace its parameters alike"
            )
        if told["used"]:
            self._reorderings_left = 0 if told["used"] == self._order else self._reorderings_left - 1
            self._order = told["used"]

    def _bucketed(self, parameters: list[Tensor]) -> list[list[Tensor]]:
        """The parameters of a bucket have one owner, dtype and device."""
        buckets: list[list[Tensor]] = []
        latest: dict[object, list[Tensor]] = {}
        room: dict[object, int] = {}
        for parameter in parameters:
            key = self._owners[parameter], parameter.dtype, parameter.device
            if parameter.nbytes > room.get(key, 0):
                latest[key] = []
                room[key] = self._comm.settings.bucket_bytes
                buckets.append(latest[key])
            latest[key].append(parameter)
            room[key] -= parameter.nbytes
        return buckets

    def _send(self, bucket: list[Tensor]) -> _Transfer:
        owner = self._owners[bucket[0]]
        values = [parameter.detach() for parameter in bucket]
        first = values[0]
        count = sum(value.numel() for value in values)
        sent_dtype, sent_count = dtypes.sent_form(first.dtype, count, first.is_cpu)
        staged = None
        if len(values) == 1 and (sent_dtype, sent_count) == (first.dtype, count) and self._can_travel_itself(first):
            operand = first
        elif owner == self._comm.rank:
            operand = self._comm.operands.isolated(dtypes.sendable(joined([value.reshape(-1) for value in values])))
        else:
            with torch.inference_mode(False):
                staged = first.new_empty(sent_count, dtype=sent_dtype)
            operand = staged
        return _Transfer(self._comm.transport.start_broadcast(operand, owner), values, staged)

    def _can_travel_itself(self, value: Tensor) -> bool:
        if not self._comm.operands.are_deferred(value):
            return value.is_contiguous()
        return value.dim() <= 2 and not bridge.is_view(value)  # Larger ranks may be stored permuted.

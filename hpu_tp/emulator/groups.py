"""The "hccl" process group, as torch.distributed sees it."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hpu_tp.emulator.collectives import HcclCalls
from hpu_tp.emulator.compiling import hidden_from_dynamo
from hpu_tp.emulator.device import DEVICE
from hpu_tp.emulator.exchanges import Finish
from hpu_tp.emulator.memory import on_host
from hpu_tp.emulator.signatures import leaves
from hpu_tp.emulator.transport import GlooWire, connect
from hpu_tp.emulator.unsupported import NotEmulatedError

Tensors = Sequence[torch.Tensor]


class Work(dist.Work):
    """It keeps the outputs alive. With lazy collectives, waiting is one step and nothing more."""

    def __init__(self, outputs: list[torch.Tensor], unfinished: list[Finish]) -> None:
        super().__init__()
        self._outputs = outputs
        self._unfinished = unfinished

    @hidden_from_dynamo
    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        return True

    @hidden_from_dynamo
    def synchronize(self) -> None:
        if DEVICE.flags.lazy_collectives:
            DEVICE.step()
        while self._unfinished:
            with on_host():
                self._unfinished.pop(0)()

    def is_completed(self) -> bool:
        if self._unfinished:
            self.synchronize()
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.is_completed()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


def _collective(method: Callable[..., None]) -> Any:
    """Sends host tensors to gloo, and gives a Work for the first argument, which holds the outputs."""

    @functools.wraps(method)
    @hidden_from_dynamo
    def call(group: "ProcessGroupHCCL", outputs: Any, /, *args: Any, **kwargs: Any) -> dist.Work:
        tensors = list(leaves(outputs))
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in leaves([tensors, args])):
            return getattr(group._host_backend(), method.__name__)(outputs, *args, **kwargs)
        method(group, outputs, *args, **kwargs)
        return group._work(tensors)

    return call


class ProcessGroupHCCL(dist.ProcessGroup):
    """torch lets a group written in Python stand for all devices, so this one also serves "cpu:gloo,hpu:hccl"."""

    # What torch asks of a backend, which this group is to itself.
    supports_coalescing = supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._calls = HcclCalls(GlooWire(dist.PrefixStore("device", store), rank, size, timeout))
        self._host = connect(dist.PrefixStore("host", store), rank, size, timeout)
        self._coalesced: list[Work] | None = None
        self._name = self._description = ""

    @_collective
    def allreduce(self, tensors: Tensors, opts: Any = None, op: Any = dist.ReduceOp.SUM) -> None:
        for tensor in leaves(tensors):
            self._calls.all_reduce(tensor, _op(opts, op))

    @_collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> None:
        for tensor in tensors:
            self._calls.all_reduce(tensor, _op(opts))

    @_collective
    def reduce(self, tensors: Tensors, opts: Any) -> None:
        for tensor in tensors:
            self._calls.all_reduce(tensor, opts.reduceOp, "reduce", opts.rootRank)

    @_collective
    def broadcast(self, tensors: Tensors, opts: Any = None, root: int = 0) -> None:
        for tensor in leaves(tensors):
            self._calls.broadcast(tensor, root if opts is None else getattr(opts, "rootRank", opts))

    @_collective
    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> None:
        if isinstance(tensors, torch.Tensor):
            outputs, tensors = [outputs], [tensors]
        for rows, tensor in zip(outputs, tensors, strict=True):
            self._calls.all_gather_list(rows, tensor)

    @_collective
    def _allgather_base(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> None:
        self._calls.all_gather(output, tensor)

    @_collective
    def allgather_into_tensor_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> None:
        for output, tensor in zip(outputs, tensors, strict=True):
            self._calls.all_gather(output, tensor)

    @_collective
    def reduce_scatter(self, outputs: Tensors, tensors: Sequence[Tensors], opts: Any = None) -> None:
        for output, rows in zip(outputs, tensors, strict=True):
            self._calls.reduce_scatter_list(output, rows, _op(opts))

    @_collective
    def _reduce_scatter_base(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> None:
        self._calls.reduce_scatter(output, tensor, _op(opts))

    @_collective
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> None:
        for output, tensor in zip(outputs, tensors, strict=True):
            self._calls.reduce_scatter(output, tensor, _op(opts))

    @_collective
    def alltoall_base(
        self, output: torch.Tensor, tensor: torch.Tensor, output_splits: Any, splits: Any, opts: Any = None
    ) -> None:
        self._calls.all_to_all(output, tensor, output_splits or (), splits or ())

    @_collective
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> None:
        for tensor in tensors:
            self._calls.transfer("send", tensor, peer, tag)

    @_collective
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> None:
        for tensor in tensors:
            self._calls.transfer("recv", tensor, peer, tag)

    @_collective
    def alltoall(self, *args: Any) -> None:
        raise NotEmulatedError("all_to_all of lists (all_to_all_single is)")

    @_collective
    def allgather_coalesced(self, *args: Any) -> None:
        raise NotEmulatedError("all_gather_coalesced")

    @_collective
    def gather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any) -> None:
        self._calls.gather(list(leaves(outputs)), tensors[0], opts.rootRank)

    @_collective
    def scatter(self, *args: Any) -> None:
        raise RuntimeError("HCCL does not support scatter")

    @_collective
    def recv_anysource(self, *args: Any) -> None:
        raise RuntimeError("HCCL does not support a recv from any source")

    # The names that torch 2.13 calls. They are aliases, so a call passes through one public method only.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def barrier(self, opts: Any = None) -> Work:
        self._calls.barrier()
        return self._work([])

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work([output for work in works for output in work.result()], [work.synchronize for work in works])

    def _work(self, outputs: list[torch.Tensor]) -> Work:
        if DEVICE.flags.lazy_mode != 1:
            DEVICE.step()
        work = Work(outputs, self._calls.unfinished)
        self._calls.unfinished = []
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _get_backend(self, device: torch.device) -> Any:
        return self._host_backend() if device.type == "cpu" else self

    def _host_backend(self) -> Any:
        if torch.device("cpu") not in self._device_types:
            raise RuntimeError("No backend type associated with device type cpu")
        return self._host

    @property
    def _device_types(self) -> list[torch.device]:
        has_host = "cpu:" in dist.get_backend_config(self)
        return [torch.device("cpu"), torch.device("hpu")] if has_host else [torch.device("hpu")]

    def set_timeout(self, timeout: timedelta) -> None:
        self._calls.transport.timeout = timeout
        self._host.set_timeout(timeout)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "hccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _op(opts: Any, default: Any = dist.ReduceOp.SUM) -> Any:
    return default if opts is None else getattr(opts, "reduceOp", opts)

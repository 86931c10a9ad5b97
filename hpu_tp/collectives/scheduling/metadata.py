"""`broadcast_dict`: one message for everything on the host, then one broadcast for each dtype on the device."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from hpu_tp import kinds
from hpu_tp.collectives import dtypes
from hpu_tp.collectives.metadata_format import Flattener, Message, ObjectCodec, Pack, Route, rebuild
from hpu_tp.collectives.operands import Operands, joined
from hpu_tp.collectives.scheduling.routes import Routes, require_in_step
from hpu_tp.collectives.transport import Transport, has_peers
from hpu_tp.errors import InputError

_decode = msgspec.msgpack.Decoder(Message).decode


class Metadata:
    """On a Transport that does not overlap it is the plain form: a broadcast for each tensor."""

    def __init__(self, group: dist.ProcessGroup, transport: Transport, operands: Operands, routes: Routes) -> None:
        self._transport = transport
        self._operands = operands
        self._routes = routes
        self._packed = transport.overlaps
        self._has_peers = has_peers(group)

    def send(
        self, values: dict[Any, Any] | None, src: int, objects: ObjectCodec | None, route: Route | None
    ) -> dict[Any, Any]:
        if not self._has_peers:
            return _checked(values)
        position = self._transport.tally.count
        route = route or self._routes.chosen
        try:
            encoded, apart = self._encode(position, values, objects)
        except Exception as error:  # Whatever it is, the other ranks are waiting to hear.
            refusal = f"rank {src} cannot broadcast its dict: {error}"
            route.send(
                msgspec.msgpack.encode(Message(position, refusal=refusal.encode(errors="replace").decode())), src
            )
            raise InputError(refusal) from error
        route.send(encoded, src)
        for operand in self._operands_of(apart):
            self._broadcast(operand, src)
        return _checked(values)

    def receive(self, src: int, objects: ObjectCodec | None, route: Route | None) -> dict[Any, Any]:
        if not self._has_peers:
            raise InputError(f"torch's fake backend has no rank {src} to send a dict: make this rank the source")
        position = self._transport.tally.count
        message = _decode((route or self._routes.chosen).receive(src))
        require_in_step(position, message.position, src)
        if message.refusal:
            raise InputError(message.refusal)
        # All arrive before any is cut up, so that the cutting shares one launch.
        flats = [self._receive_pack(pack, src) for pack in message.packs]
        tensors = [
            _unpacked(flat.to(getattr(torch, pack.dtype)), pack.shapes)
            for flat, pack in zip(flats, message.packs, strict=True)
        ]
        return rebuild(message.tree, tensors, objects)

    def _encode(
        self, position: int, values: dict[Any, Any] | None, objects: ObjectCodec | None
    ) -> tuple[bytes, list[list[Tensor]]]:
        """The message, and the tensors of each pack that travels apart from it."""
        flattener = Flattener(self._packed, objects)
        tree = flattener.flatten(dict(_checked(values)))
        apart = []
        for pack, tensors in zip(flattener.packs, flattener.tensors, strict=True):
            if filled := [x.detach() for x in tensors if x.numel()]:
                if self._packed and pack.device == "cpu":
                    pack.data = _bytes_of(filled)
                else:
                    apart.append(filled)
        return msgspec.msgpack.encode(Message(position, tree, flattener.packs)), apart

    def _operands_of(self, packs: list[list[Tensor]]) -> list[Tensor]:
        on_device = [x for pack in packs for x in pack if not x.is_cpu]
        flats = iter(self._operands.after_break(on_device, kinds.BROADCAST) if on_device else ())
        joins = [joined([x.reshape(-1) if x.is_cpu else next(flats) for x in pack]) for pack in packs]
        return [self._operands.isolated(dtypes.sendable(flat)) for flat in joins]

    def _receive_pack(self, pack: Pack, src: int) -> Tensor:
        dtype = getattr(torch, pack.dtype)
        if pack.data is not None:
            return torch.frombuffer(pack.data, dtype=dtype)
        dtype, count = dtypes.sent_form(dtype, sum(map(math.prod, pack.shapes)), pack.device == "cpu")
        buffer = torch.empty(count, dtype=dtype, device=pack.device)
        if count:
            self._broadcast(buffer, src)
        return buffer

    def _broadcast(self, buffer: Tensor, src: int) -> None:
        if buffer.is_cpu:
            # `view(-1)` would keep the stride of a single element, which then cannot be seen as bytes.
            self._routes.gloo.broadcast(buffer.as_strided([buffer.numel()], [1]).view(torch.uint8), src)
        else:
            self._transport.broadcast(buffer, src)


def _checked(values: dict[Any, Any] | None) -> dict[Any, Any]:
    if not isinstance(values, dict):
        raise InputError(f"the source rank passed {type(values).__name__}: pass a dict there")
    return values


def _bytes_of(tensors: Sequence[Tensor]) -> bytearray:
    data = bytearray(sum(x.nbytes for x in tensors))
    torch.frombuffer(data, dtype=tensors[0].dtype).copy_(joined([x.reshape(-1) for x in tensors]))
    return data


def _unpacked(flat: Tensor, shapes: list[Sequence[int]]) -> list[Tensor]:
    if [list(flat.shape)] == shapes:
        return [flat]
    tensors = []
    start = 0
    for shape in shapes:
        count = math.prod(shape)
        part = flat[start : start + count].view(tuple(shape)) if count else flat.new_empty(tuple(shape))
        # An HPU graph is cached under its inputs' offsets if they are views, and would be captured again for each.
        tensors.append(part if flat.is_cpu or not count else part.clone())
        start += count
    return tensors

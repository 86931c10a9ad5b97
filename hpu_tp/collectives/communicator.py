"""Puts together one process group's collectives for the mode in force. Scheduling code is loaded at its first use."""

import functools
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from hpu_tp import bridge, kinds
from hpu_tp.collectives import transport
from hpu_tp.collectives.breaks import BREAKS_OF_MODE
from hpu_tp.collectives.metadata_format import ObjectCodec, Route
from hpu_tp.collectives.operands import Operands
from hpu_tp.collectives.startup import is_in_trial, start_up
from hpu_tp.collectives.tensors import TensorCollectives
from hpu_tp.errors import InputError
from hpu_tp.hooks import announce_exchange
from hpu_tp.settings import Mode, Settings

if TYPE_CHECKING:
    from hpu_tp.collectives.scheduling.metadata import Metadata
    from hpu_tp.collectives.scheduling.narrowing import Narrowed
    from hpu_tp.collectives.scheduling.routes import Routes


class Communicator(TensorCollectives):
    """Blocking collectives on one process group. Every rank passes the same shape and dtype.

    Make it on all ranks of the group, before any HPU graph is captured.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, settings: Settings | None = None) -> None:
        group = transport.resolve(group)
        settings, gate = start_up(group, settings or Settings.from_env())
        self.group = group
        self.settings = settings
        self._gate = gate
        breaks_class = BREAKS_OF_MODE[settings.mode]
        calls = transport.StockTransport(group) if settings.mode == "off" else transport.Transport(group)
        if gate and is_in_trial() and settings.mode != "off":
            from hpu_tp.collectives.corruption import CorruptingBreaks, CorruptingTransport

            calls = CorruptingTransport(group, gate)  # type: ignore[arg-type]
            if settings.mode == "auto":
                breaks_class = CorruptingBreaks
        # The bridge's other two groups break the graph themselves, or have no graph. A gloo group needs no device.
        is_deferred = bridge.state() is bridge.State.LAZY_COLLECTIVES and transport.backend_of(group) != "gloo"
        self.breaks = breaks_class(settings, gate) if is_deferred else None
        super().__init__(group.rank(), calls, Operands(self.breaks), settings.chunk_bytes)
        self._narrowed: Narrowed | None = None
        if settings.wire == "bf16" and settings.mode != "off" and self.size > 1:
            from hpu_tp.collectives.scheduling import narrowing

            self._narrowed = narrowing.Narrowed(self)
        transport.release_at_exit(self)

    @property
    def mode(self) -> Mode:
        """The mode in force, which is `safe` once a plan turns out not to fit."""
        return "safe" if self._gate and self._gate.has_fallen_back() else self.settings.mode

    @property
    def activations(self) -> "Communicator | Narrowed":
        """These collectives, for tensors that HPU_TP_WIRE=bf16 may round. The Communicator's own never round."""
        return self._narrowed or self

    def broadcast_dict(
        self,
        values: dict[Any, Any] | None = None,
        src: int = 0,
        *,
        objects: ObjectCodec | None = None,
        route: Route | None = None,
    ) -> dict[Any, Any]:
        """The dict of rank `src` of the group. The other ranks pass None.

        `objects` encodes values that are not tensors or plain data. `route` stands in for HPU_TP_BROADCAST's.
        """
        self._check_source(src)
        if bridge.capture.graph() is not None:
            raise InputError("an HPU graph's replays would not repeat broadcast_dict: call it outside the graph")
        call = functools.partial(self._metadata.send, values) if self.rank == src else self._metadata.receive
        return announce_exchange(kinds.BROADCAST_DICT, self.group, functools.partial(call, src, objects, route))

    @functools.cached_property
    def routes(self) -> "Routes":
        from hpu_tp.collectives.scheduling.routes import Routes

        return Routes(self.group, self.transport, self.settings)

    @functools.cached_property
    def _metadata(self) -> "Metadata":
        from hpu_tp.collectives.scheduling.metadata import Metadata

        return Metadata(self.group, self.transport, self.operands, self.routes)

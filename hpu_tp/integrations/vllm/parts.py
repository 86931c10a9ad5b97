"""What a part of the plugin is. The table of parts is in plugin.py."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch.distributed as dist
from torch import nn

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, logger
from hpu_tp.settings import Settings


class Part:
    """One independent change to vLLM. Each model that a worker builds gets an instance.

    The methods run in the order below, on every rank. One that raises `DeclinedError`, before it has changed anything,
    ends this part alone, and the status gives the reason. So a part that has nothing to do declines too, and one that
    has not declined is on. Any other error stops the server.
    """

    name: ClassVar[str]
    """In the status and the metrics."""
    corrects_stock: ClassVar[bool] = False
    """Whether it runs in `off` too, where it may only correct wrong results."""
    adapts_drafts: ClassVar[bool] = False
    """Whether it is given speculative decoding's draft model too."""

    @classmethod
    def at_plugin_load(cls, settings: Settings) -> None:
        """Once in every process. Other plugins may come later, so import none of vLLM's layers or loaders here."""

    def __init__(self, settings: Settings, model: nn.Module, vllm_config: Any, runner: Any) -> None:
        """`runner` is the Gaudi model runner that loads the model, or None if the plugin does not know it."""
        self.settings = settings
        self.model = model
        self.vllm_config = vllm_config
        self.runner = runner
        self.why_off: str | None = None

    def step_aside(self, reason: str) -> None:
        """For a speed-up that fails its proof while serving. It must then leave the work to the original."""
        self.why_off = reason
        logger.warning("hpu_tp: %s is now off, because %s.", self.name, reason)

    def before_weights(self) -> None:
        """The groups exist and the model is built."""

    def after_loading(self) -> None:
        """The weights are quantized and on the device. Nothing is compiled or wrapped, and the KV cache has no size."""

    def after_wrapping(self) -> None:
        """The runner has put `torch.compile` or an HPU graph around the model, and has not yet run it."""

    def describe(self) -> str:
        """What it does, for its row of the status table. Only rank 0 is asked, and only while the part is on."""
        return ""

    def why_idle(self) -> str | None:
        """Why it does nothing at present, if that can change again. Asked after each step, like the next."""
        return None

    def counts(self) -> dict[str, int]:
        """Its running totals, by their names in metrics.py."""
        return {}

    def before_reloading(self) -> None:
        """Some or all weights are about to be loaded again. It is too late to decline, here and below."""

    def after_reloading(self) -> None:
        """They have been, and no step has run since."""


@contextlib.contextmanager
def on_all_ranks(group: Any = None) -> Iterator[None]:
    """If the block declines on any rank of vLLM's `group`, by default the tensor-parallel one, it declines on all.

    Put it around the checks of a part that changes which collectives run, and make the change after it.
    """
    group = group or find("vllm.distributed", "get_tp_group")()
    reasons: list[str | None] = [None]
    try:
        yield
    except DeclinedError as error:
        reasons = [str(error)]
    if group.world_size > 1:
        own = reasons[0]
        reasons = [None] * group.world_size
        dist.all_gather_object(reasons, own, group=group.cpu_group)
    if reason := next(filter(None, reasons), None):
        raise DeclinedError(reason if all(reasons) else f"on rank {reasons.index(reason)}, {reason}")

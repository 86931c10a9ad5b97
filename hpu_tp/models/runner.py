"""Prefill and decode for MiniMax-M2. Every rank makes the same calls and gets the same answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_tp import bridge
from hpu_tp.collectives.steps import optimize, step
from hpu_tp.errors import InputError
from hpu_tp.models.checkpoint import Checkpoint
from hpu_tp.models.minimax_m2 import MiniMaxM2, ModelOptions
from hpu_tp.models.qk_factor import Peers
from hpu_tp.models.qk_norm import REPLICATING
from hpu_tp.models.shard import Shard
from hpu_tp.settings import Settings


class Generation(NamedTuple):
    """`tokens` is [batch, steps], and `logits` is [batch, steps, vocabulary]."""

    tokens: Tensor
    logits: Tensor


class Runner:
    """Owns a KV cache and the captured graphs, one for each input shape. Results are fp32, on the host.

    `graphs` defaults to capturing wherever the bridge can: on an HPU, with lazy collectives.
    """

    def __init__(
        self, shard: Shard, comm: Peers, options: ModelOptions | None = None, *, graphs: bool | None = None
    ) -> None:
        if shard.replicas != self._replica_count():
            raise InputError(f"the shard holds one of {shard.replicas} replicas' experts: use a DataParallelRunner")
        self.shard = shard
        self.options = options or options_of(comm)
        can_capture = shard.device.type == "hpu" and bridge.state() is bridge.State.LAZY_COLLECTIVES
        if graphs and not can_capture:
            raise InputError(
                "HPU graphs need the hpu device, PT_HPU_LAZY_MODE=1 and PT_HPU_ENABLE_LAZY_COLLECTIVES=true"
            )
        self.graphs = can_capture if graphs is None else graphs
        self.model = optimize(MiniMaxM2(shard, comm, self.options))
        if self.graphs:
            bridge.wrap_in_hpu_graph(self.model, disable_tensor_cache=True)
        self._lengths: list[int] = []

    @classmethod
    def load(
        cls,
        folder: str | Path,
        comm: Peers,
        options: ModelOptions | None = None,
        *,
        device: str | None = None,
        dtype: torch.dtype = torch.float32,
        expert_parallel: bool = False,
        graphs: bool | None = None,
    ) -> "Runner":
        """Reads this rank's shard, onto the HPU by default if the bridge is loaded."""
        shard = load_shard(folder, comm, options, device, dtype=dtype, expert_parallel=expert_parallel)
        return cls(shard, comm, options, graphs=graphs)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Starts a new batch, and returns the logits of each prompt's next token. Lengths may differ."""
        if not 0 < len(prompts) <= self.options.max_batch:
            raise InputError(f"got {len(prompts)} prompts: give 1 to max_batch={self.options.max_batch}")
        if not all(len(prompt) for prompt in prompts):
            raise InputError("a prompt is empty: give each at least one token")
        return self._extend([0] * len(prompts), prompts)

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Appends one token to each sequence, and returns the logits of the next."""
        if not self._lengths or len(tokens) != len(self._lengths):
            raise InputError(f"got {len(tokens)} tokens for {len(self._lengths)} prefilled prompts: give one for each")
        return self._extend(self._lengths, [[token] for token in tokens])

    def generate(self, prompts: Sequence[Sequence[int]], steps: int) -> Generation:
        """Greedy decoding of `steps` tokens: one prefill, then `steps - 1` decode steps."""
        if steps < 1:
            raise InputError(f"cannot generate {steps} tokens: ask for at least one")
        history = [self.prefill(prompts)]
        while len(history) < steps:
            history.append(self.decode(history[-1].argmax(dim=-1).tolist()))
        logits = torch.stack(history, dim=1)
        return Generation(logits.argmax(dim=-1), logits)

    @torch.inference_mode()
    def _extend(self, starts: list[int], rows: Sequence[Sequence[int]]) -> Tensor:
        width = max(map(len, rows))
        capacity = self.options.max_length
        if max(starts) + width > capacity:
            raise InputError(f"a sequence of {max(starts) + width} tokens exceeds the KV cache: raise max_length")
        # Padding lands after a sequence's end, where it stays masked until a real token overwrites it.
        tokens = torch.tensor([[*row, *[0] * (width - len(row))] for row in rows])
        if tokens.min() < 0 or tokens.max() >= self.shard.config.vocab_size:
            raise InputError(f"a token is outside the vocabulary: use 0 to {self.shard.config.vocab_size - 1}")
        with step():
            logits = self._logits(tokens, starts, [len(row) for row in rows])
        self._lengths = [start + len(row) for start, row in zip(starts, rows, strict=True)]
        # Trimmed on the host: copying a strided view there would cost the device another launch.
        return logits.cpu()[: len(rows), : self.shard.config.vocab_size].float()

    def _replica_count(self) -> int:
        return 1

    def _logits(self, tokens: Tensor, starts: list[int], lengths: list[int]) -> Tensor:
        batch, width = tokens.shape
        positions = torch.tensor(starts).unsqueeze(1) + torch.arange(width)
        cache_slots = positions + torch.arange(batch).unsqueeze(1) * self.options.max_length
        selected = torch.tensor([index * width + length - 1 for index, length in enumerate(lengths)])
        inputs = (tokens, positions.flatten(), cache_slots.flatten(), selected)
        return self.model.logits(self.model(*(tensor.to(self.shard.device) for tensor in inputs)))


def load_shard(folder: str | Path, comm: Peers, options: ModelOptions | None, device: str | None, **rest: Any) -> Shard:
    """This rank's, with the q/k factors if the options need them. The `rest` are arguments of Shard."""
    device = device or ("cpu" if bridge.state() is bridge.State.ABSENT else "hpu")
    full_qk = (options or options_of(comm)).qk_norm in REPLICATING
    return Shard(Checkpoint(folder), comm.rank, comm.size, device=device, full_qk=full_qk, **rest)


def options_of(comm: Peers) -> ModelOptions:
    settings = getattr(comm, "settings", None) or Settings.from_env()
    return ModelOptions(qk_norm=settings.qk_norm, qk_norm_tokens=settings.qk_norm_tokens)

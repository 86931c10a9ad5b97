"""Builds the inputs of a plain decode step with array operations.

The runner takes each cache block of each request through a dozen Python lists, so its step slows as contexts grow.
The tensors and the uploads here are the same as its own, which the first steps of each size prove.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_tp.integrations.vllm.hook_points import DeclinedError, find, runner_method, wrap_method
from hpu_tp.integrations.vllm.parts import Part
from hpu_tp.integrations.vllm.speedups.proof import Proof

_RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner"
_OTHER_ATTENTION = (
    "interleaved_sliding_window",
    "model_has_chunked_attention",
    "uses_mrope",
    "num_mamba_like_layers",
    "dsa_index_topk",
)
_UNUSED = {f"{kind}_block_{field}": None for kind in ("window", "chunked") for field in ("list", "usage", "groups")}


class ArrayDecodeInputs(Part):
    name = "decode_inputs"

    def after_wrapping(self) -> None:
        if any(getattr(self.runner, name, False) for name in _OTHER_ATTENTION):
            raise DeclinedError("the model's attention is not plain")
        runner_method(self.runner, "get_dp_padding")
        self._inputs = DecodeInputs(self.runner)
        wrap_method(self.runner, "_create_decode_input_data", self._create)
        self._proof = Proof(self)

    def describe(self) -> str:
        return "They are built from arrays."

    def _create(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 5 or not self._is_plain(*args):
            return stock(*args, **kwargs)
        count, _, context_lens, table, scheduler_output = args
        kind = self._kind(count, context_lens)
        ours = functools.partial(self._inputs.create, count, context_lens, table, scheduler_output)
        return self._proof.run(kind, functools.partial(stock, *args), ours)

    def _kind(self, count: int, context_lens: np.ndarray) -> tuple[int, ...]:
        """A runner may have ways of its own with long contexts, padding, overfull buckets and moved blocks."""
        lengths = context_lens // self.runner.block_size + 1
        longest = int(lengths.max())
        blocks = int(lengths.sum())
        rows, _, room = self.runner.bucketing_manager.find_decode_bucket(count, blocks)
        return rows, longest.bit_length(), count < rows, blocks > room, self._inputs.note_moves()

    def _is_plain(self, count: int, scheduled: list[int], _contexts: Any, _table: Any, scheduler_output: Any) -> bool:
        """One token for each request, which under async scheduling the last step has left on the device."""
        if scheduler_output is None or scheduled[:count] != [1] * count:
            return False
        batch = self.runner.input_batch
        sampled = batch.prev_req_id_to_index or {}
        return not self.runner.use_async_scheduling or all(name in sampled for name in batch.req_ids[:count])


class DecodeInputs:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._upload = functools.partial(find(_RUNNER, "async_h2d_copy"), device=runner.device)
        self._metadata_class = find(_RUNNER, "HPUAttentionMetadataV1")
        self._result_class = find(_RUNNER, "DecodeInputData")
        self._moves: list[int] = []
        self._moves_array = np.empty(0, np.int64)
        self._has_moved = False

    def create(self, count: int, context_lens: np.ndarray, block_table: Tensor, scheduler_output: Any) -> Any:
        runner = self._runner
        block_size = runner.attn_block_size
        table = block_table.numpy()
        lengths = context_lens // block_size + 1
        batch = runner.bucketing_manager.find_decode_bucket(count, int(lengths.sum()), False)[0]
        batch += runner.get_dp_padding(batch)

        positions = np.zeros((batch, 1), np.int32)
        tokens = np.zeros((batch, 1), np.int32)
        positions[:count, 0] = runner.positions_cpu.numpy()[:count]
        tokens[:count, 0] = runner.input_ids_cpu.numpy()[:count]
        rows = np.arange(count)
        logit_rows = np.zeros(batch, np.int32)
        logit_rows[:count] = rows

        last_blocks, offsets = np.divmod(positions[:count, 0], block_size)
        slots = np.empty((batch, 1), np.int64)
        slots[:count, 0] = self._moved(table[rows, last_blocks]) * block_size + offsets
        slots[count:, 0] = runner._PAD_BLOCK_ID * block_size + np.arange(batch - count) % block_size

        width = int(lengths.max())
        blocks = self._moved(table[:count, :width][np.arange(width) < lengths[:, None]])

        # torch.tensor copies, since the bridge would need the GIL to free numpy's memory after an upload.
        positions_on_device = self._upload(torch.tensor(positions))
        block_list, block_groups, block_usage = self._attention_buffers(blocks, lengths, slots)
        metadata = self._metadata_class.make_decode_metadata(
            block_list=self._upload(block_list),
            block_usage=self._upload(block_usage),
            block_groups=self._upload(block_groups),
            slot_mapping=self._upload(torch.tensor(slots)),
            block_size=block_size,
            input_positions=None,
            **_UNUSED,
        )
        tokens_on_device = self._upload(torch.tensor(tokens))
        if runner.use_async_scheduling:  # The last step's tokens have not reached the host.
            runner._prepare_input_ids(scheduler_output)
            tokens_on_device[:count] = runner.input_ids_hpu[:count].view(-1, 1)
        logits_indices, drafts = runner._prepare_spec_decode_inputs(
            scheduler_output, torch.tensor(logit_rows), tokens_on_device, 1
        )
        return self._result_class(
            num_decodes=count,
            token_ids=tokens_on_device,
            position_ids=positions_on_device,
            logits_indices=self._upload(logits_indices),
            attn_metadata=metadata,
            spec_decode_metadata=drafts,
        )

    def note_moves(self) -> bool:
        """Whether the runner's defragmenter has moved any block. Call it before `create`."""
        defragmenter = getattr(self._runner, "defragmenter", None)
        moves = getattr(defragmenter, "fwd_mapping_table", [])
        if moves != self._moves:
            self._moves = moves.copy()
            self._moves_array = np.array(moves, np.int64)
            self._has_moved = bool((self._moves_array != np.arange(len(moves))).any())
        return self._has_moved

    def _moved(self, blocks: np.ndarray) -> np.ndarray:
        blocks = blocks.astype(np.int64)
        if not self._has_moved:
            return blocks
        return np.where(blocks < len(self._moves), self._moves_array.take(blocks, mode="clip"), blocks)

    def _attention_buffers(self, blocks: np.ndarray, lengths: np.ndarray, slots: np.ndarray) -> tuple[Tensor, ...]:
        """For each place in the bucket: the block, the request that owns it, and how many tokens it holds."""
        runner = self._runner
        batch = len(slots)
        ends = lengths.cumsum()
        block_size = runner.attn_block_size
        in_cache = runner._PAD_BLOCK_ID + 1
        contiguous = runner.use_contiguous_pa  # Then a block's place is its number.
        needed = int(blocks.max()) + 1 if contiguous else len(blocks)
        size = runner.bucketing_manager.find_decode_bucket(batch, needed)[2]
        if contiguous and not needed <= size <= in_cache:  # Each release has its own way out of these.
            tables = [table.tolist() for table in np.split(blocks, ends[:-1])]
            return tuple(runner.get_habana_paged_attn_buffers(tables, slots.tolist(), batch, block_size=block_size))
        size += runner.get_dp_padding(size)
        size = max(size, needed)  # Requests that share a prefix each list its blocks, and can overfill any bucket.
        if contiguous:  # As the newest runner does. Older ones would reach past the end of the cache.
            size = min(size, in_cache)

        owners = np.arange(len(lengths)).repeat(lengths)
        usage = np.full(len(blocks), block_size)
        usage[ends - 1] = slots[: len(lengths), 0] % block_size + 1

        def placed(values: np.ndarray, padding: int) -> Tensor:
            buffer = np.full(size, padding, np.int64)
            buffer[blocks if contiguous else slice(needed)] = values
            return torch.tensor(buffer)

        return placed(blocks, runner._PAD_BLOCK_ID), placed(owners, -1), placed(usage, 1).to(runner.model_config.dtype)

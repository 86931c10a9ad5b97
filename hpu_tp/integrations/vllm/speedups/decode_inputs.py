"""Builds the inputs of a plain decode step with array operations.

The runner takes each cache block of each request through a dozen Python lists, so its step slows as contexts grow.
The tensors and the uploads here are the same as its own. A step that is not plain goes to the runner's code.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_tp.integrations.vllm.hook_points import find
from hpu_tp.integrations.vllm.known_source import require_known
from hpu_tp.integrations.vllm.parts import Part

_RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner"
_UNUSED = {f"{kind}_block_{field}": None for kind in ("window", "chunked") for field in ("list", "usage", "groups")}


class ArrayDecodeInputs(Part):
    name = "decode_inputs"
    subject = "the inputs of decode steps"

    def after_wrapping(self) -> None:
        stock = require_known(self.runner, "_create_decode_input_data", "c9348c09", "e2e30732", "52312e16")
        require_known(self.runner, "get_habana_paged_attn_buffers", "6c114e2d", "26a259e6", "c49668cd")
        require_known(self.runner, "_resolve_all_blocks", "6a9b4a0a")
        require_known(self.runner, "_resolve_block", "00e347cb")
        defragmenter = find(_RUNNER, "OnlineDefragmenter")
        require_known(defragmenter, "resolve", "448fdf3f")
        require_known(defragmenter, "resolve_all", "cbe51b90")
        self.runner._create_decode_input_data = DecodeInputs(self.runner, stock).create

    def describe(self) -> str:
        return "Decode inputs are built from arrays." if _has_plain_attention(self.runner) else ""


def _has_plain_attention(runner: Any) -> bool:
    windowed = runner.interleaved_sliding_window or runner.model_has_chunked_attention
    return not (windowed or runner.uses_mrope or runner.num_mamba_like_layers)


class DecodeInputs:
    def __init__(self, runner: Any, stock: Any) -> None:
        self._runner, self._stock = runner, stock
        self._upload = functools.partial(find(_RUNNER, "async_h2d_copy"), device=runner.device)
        self._metadata_class = find(_RUNNER, "HPUAttentionMetadataV1")
        self._result_class = find(_RUNNER, "DecodeInputData")
        self._moves: list[int] = []
        self._moves_array = np.empty(0, np.int64)

    def create(
        self,
        num_decodes: int,
        num_scheduled_tokens: list[int],
        context_lens: np.ndarray,
        block_table_cpu_tensor: Tensor,
        scheduler_output: Any = None,
    ) -> Any:
        runner, count = self._runner, num_decodes
        one_token_each = num_scheduled_tokens[:count] == [1] * count
        if not (one_token_each and scheduler_output is not None and _has_plain_attention(runner)):
            return self._stock(count, num_scheduled_tokens, context_lens, block_table_cpu_tensor, scheduler_output)

        block_size, table = runner.attn_block_size, block_table_cpu_tensor.numpy()
        lengths = context_lens // block_size + 1
        batch = runner.bucketing_manager.find_decode_bucket(count, int(lengths.sum()), False)[0]
        batch += runner.get_dp_padding(batch)

        positions, tokens = np.zeros((batch, 1), np.int32), np.zeros((batch, 1), np.int32)
        positions[:count, 0] = runner.positions_cpu.numpy()[:count]
        tokens[:count, 0] = runner.input_ids_cpu.numpy()[:count]
        rows, logit_rows = np.arange(count), np.zeros(batch, np.int32)
        logit_rows[:count] = rows

        last_blocks, offsets = np.divmod(positions[:count, 0], block_size)
        slots = np.empty((batch, 1), np.int64)
        slots[:count, 0] = self._moved(table[rows, last_blocks]) * block_size + offsets
        slots[count:, 0] = runner._PAD_BLOCK_ID * block_size + np.arange(batch - count) % block_size

        width = int(lengths.max())
        blocks = self._moved(table[:count, :width][np.arange(width) < lengths[:, None]])

        positions_on_device = self._upload(torch.from_numpy(positions))
        block_list, block_groups, block_usage = self._attention_buffers(blocks, lengths, slots)
        metadata = self._metadata_class.make_decode_metadata(
            block_list=self._upload(block_list),
            block_usage=self._upload(block_usage),
            block_groups=self._upload(block_groups),
            slot_mapping=self._upload(torch.from_numpy(slots)),
            block_size=block_size,
            input_positions=None,
            **_UNUSED,
        )
        tokens_on_device = self._upload(torch.from_numpy(tokens))
        if runner.use_async_scheduling:  # The last step's tokens have not reached the host.
            runner._prepare_input_ids(scheduler_output)
            tokens_on_device[:count] = runner.input_ids_hpu[:count].view(-1, 1)
        logits_indices, drafts = runner._prepare_spec_decode_inputs(
            scheduler_output, torch.from_numpy(logit_rows), tokens_on_device, 1
        )
        return self._result_class(
            num_decodes=count,
            token_ids=tokens_on_device,
            position_ids=positions_on_device,
            logits_indices=self._upload(logits_indices),
            attn_metadata=metadata,
            spec_decode_metadata=drafts,
        )

    def _moved(self, blocks: np.ndarray) -> np.ndarray:
        """Where the runner's defragmenter has put these blocks."""
        blocks, defragmenter = blocks.astype(np.int64), getattr(self._runner, "defragmenter", None)
        if not (defragmenter and defragmenter.enabled and (moves := defragmenter.fwd_mapping_table)):
            return blocks
        if moves != self._moves:
            self._moves, self._moves_array = moves.copy(), np.array(moves, np.int64)
        return np.where(blocks < len(moves), self._moves_array.take(blocks, mode="clip"), blocks)

    def _attention_buffers(self, blocks: np.ndarray, lengths: np.ndarray, slots: np.ndarray) -> tuple[Tensor, ...]:
        """For each place in the bucket: the block, the request that owns it, and how many tokens it holds."""
        runner, batch, ends = self._runner, len(slots), lengths.cumsum()
        block_size, in_cache = runner.attn_block_size, runner._PAD_BLOCK_ID + 1
        contiguous = runner.use_contiguous_pa  # Then a block's place is its number.
        needed = int(blocks.max()) + 1 if contiguous else len(blocks)
        size = runner.bucketing_manager.find_decode_bucket(batch, needed)[2]
        if size < needed or (contiguous and size > in_cache):  # Each release has its own way out of these.
            tables = [table.tolist() for table in np.split(blocks, ends[:-1])]
            return tuple(runner.get_habana_paged_attn_buffers(tables, slots.tolist(), batch, block_size=block_size))
        size += runner.get_dp_padding(size)
        if contiguous:  # As the newest runner does. Older ones would reach past the end of the cache.
            size = min(size, in_cache)

        owners, usage = np.arange(len(lengths)).repeat(lengths), np.full(len(blocks), block_size)
        usage[ends - 1] = slots[: len(lengths), 0] % block_size + 1

        def placed(values: np.ndarray, padding: int) -> Tensor:
            buffer = np.full(size, padding, np.int64)
            buffer[blocks if contiguous else slice(needed)] = values
            return torch.from_numpy(buffer)

        return placed(blocks, runner._PAD_BLOCK_ID), placed(owners, -1), placed(usage, 1).to(runner.model_config.dtype)

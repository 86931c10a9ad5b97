"""Paged causal attention, one request at a time."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class PlainBackend(AttentionBackend):
    supported_dtypes = (torch.float32, torch.bfloat16)

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return PlainAttention

    @staticmethod
    def get_builder_cls():
        return PlainBuilder

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str="auto"):
        return num_blocks, block_size, num_kv_heads, 2 * head_size


class PlainBuilder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class PlainAttention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *args, **kwargs):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward(self, layer, query, key, value, kv_cache, batch, output, **kwargs):
        if batch is None:
            return output.zero_()
        tokens = batch.num_actual_tokens
        kv_cache.flatten(0, 1)[batch.slot_mapping[:tokens]] = torch.cat([key, value], dim=-1)[:tokens]
        starts = batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            new = slice(starts[request], starts[request + 1])
            blocks = batch.block_table_tensor[request, : -(-length // kv_cache.shape[1])]
            k, v = kv_cache[blocks].flatten(0, 1)[:length].transpose(0, 1).chunk(2, dim=-1)
            q = query[new].transpose(0, 1)
            visible = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
            attended = scaled_dot_product_attention(q, k, v, visible, scale=self.scale, enable_gqa=True)
            output[new] = attended.transpose(0, 1)
        return output

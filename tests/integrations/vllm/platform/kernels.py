"""Plain torch in place of the kernels that the tests' models call."""

import functools

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import FP8ScaledMMLinearKernel
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router, fused_topk_router
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import PlatformEnum
from vllm.v1.worker.block_table import BlockTable

from tests.integrations.vllm.platform import plain


@functools.cache
def install():
    torch.accelerator.empty_host_cache = lambda: None
    # As on a Gaudi, the MoE layer is ordinary Python and not one opaque op.
    moe_runner.MoERunner._select_forward = lambda runner: moe_runner._moe_forward
    fused_topk_router.vllm_topk_softmax = _top_k_softmax
    BlockTable.compute_slot_mapping = _slot_mapping
    fused_topk_bias_router.vllm_topk_sigmoid = _top_k_sigmoid
    UnquantizedFusedMoEMethod.forward_native = _apply_experts
    UnquantizedFusedMoEMethod.is_monolithic = False
    linear._POSSIBLE_FP8_KERNELS[PlatformEnum.OOT] = [_ChannelFp8]
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.OOT] = [_BlockFp8]
    # fp32 activations let a test tell a misplaced scale from rounding.
    Fp8Config.get_supported_act_dtypes = classmethod(lambda cls: [torch.bfloat16, torch.float32])


def _slot_mapping(table, num_reqs, query_start_loc, positions):
    request = torch.repeat_interleave(query_start_loc[: num_reqs + 1].diff().long())
    block = table.block_table.gpu[request, positions // table.block_size]
    table.slot_mapping.gpu[: len(positions)] = block * table.block_size + positions % table.block_size


def _top_k_sigmoid(weights, indices, token_expert_indices, logits, renormalize, bias, scaling):
    return plain.route(logits.float().sigmoid(), weights.shape[1], bias)


def _top_k_softmax(weights, indices, token_expert_indices, logits, renormalize):
    return plain.route(logits.float().softmax(-1), weights.shape[1])


def _apply_experts(method, layer, x, topk_weights, topk_ids, **shared):
    return plain.experts(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids)


class _Dequantizing:
    """Multiplies by the dequantized weight, and leaves the activations as they are."""

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    apply_scaled_mm = apply_block_scaled_mm = None


class _ChannelFp8(_Dequantizing, FP8ScaledMMLinearKernel):
    def apply_weights(self, layer, x, bias=None):
        return x @ (layer.weight.float() * layer.weight_scale.view(1, -1)).to(x.dtype)


class _BlockFp8(_Dequantizing, Fp8BlockScaledMMLinearKernel):
    def apply_weights(self, layer, x, bias=None):
        rows, columns = layer.weight_block_size
        scale = layer.weight_scale_inv.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return x @ (layer.weight.float() * scale).to(x.dtype).T

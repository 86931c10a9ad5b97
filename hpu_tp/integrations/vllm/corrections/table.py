"""Every fault that the plugin corrects. `hpu-tp doctor` prints this table, and a test holds docs/vllm.md to it."""

from typing import NamedTuple


class Fault(NamedTuple):
    part: str
    """The name of the part that corrects it."""
    symptom: str
    releases: str
    """Those of vllm-gaudi that have the fault."""
    upstream: str
    """The report or the fix in vllm-project/vllm-gaudi, or "none known"."""
    until: str
    """When the correction can go."""


MODEL_FAULTS = (
    Fault(
        "whole_qk_norm",
        "Above TP 1, MiniMax-M2's q/k norm lacks its all-reduce, and answers are wrong.",
        "0.24.0 and later",
        "none known",
        "Its model stops giving `forward_qk` one rank's heads.",
    ),
    Fault(
        "k_norm_shards",
        "MiniMax-M2 crashes with more ranks than KV heads.",
        "all",
        "none known",
        "Its model cuts the k norm's weight by KV head, as vLLM's own does.",
    ),
    Fault(
        "attention_sum",
        "MiniMax-M2's attention output is all-reduced twice, or never.",
        "edited copies",
        "none known",
        "It stays, as a check.",
    ),
    Fault(
        "expert_mapping",
        "MiniMax-M2 cannot load its experts.",
        "0.24.0 and 0.26.0",
        "none known",
        "Those releases are out of use.",
    ),
    Fault(
        "expert_range",
        "With expert parallelism, an expert count that the ranks do not divide gives wrong answers.",
        "0.19.1 and later",
        "none known",
        "It takes a rank's first expert from `expert_map`.",
    ),
    Fault(
        "moe_routing",
        "A MiniMax-M2 that does not group its experts is routed by softmax.",
        "edited copies",
        "https://github.com/vllm-project/vllm-gaudi/pull/1922",
        "It stays, as a check.",
    ),
    Fault(
        "moe_reduction",
        "MiniMax-M2 all-reduces its experts' output twice, and writes garbage.",
        "0.21.0",
        "none known",
        "It stays, as a check.",
    ),
    Fault(
        "dispatch_buffers",
        "In lazy mode with tensor, data and expert parallelism together, a buffer is too small.",
        "main of 2026-08-21",
        "none known",
        "It sizes the buffer by whether the model splits its tokens.",
    ),
)

_RUNNER_FAULTS: tuple[Fault, ...] = (
    Fault(
        "resumed_requests",
        "A request that was preempted, or sat out a step, gets wrong tokens.",
        "0.19.1 and later; in part mended in 0.30",
        "https://github.com/vllm-project/vllm-gaudi/pull/1848",
        "A request that is resumed in the very next step is right too.",
    ),
    Fault(
        "shared_prefixes",
        "A prompt reads a shared prefix before it is written, and the prefix cache keeps the damage.",
        "0.19.1 and later; in part mended after 0.33",
        "https://github.com/vllm-project/vllm-gaudi/pull/1918",
        "Prompts wait for the step's decodes too.",
    ),
    Fault(
        "sampling",
        "`logit_bias`, `min_p`, `min_tokens` and other settings do nothing, or go to another request. "
        "A seed's tokens depend on the batch.",
        "0.19.1 and later; penalties are mended in 0.30",
        "https://github.com/vllm-project/vllm-gaudi/pull/1761",
        "The runner passes `scripts/check-traffic` alone.",
    ),
    Fault(
        "prompt_logprobs",
        "`prompt_logprobs` kill the engine after a preemption, and are wrong after a pause or beside another prompt.",
        "0.19.1 and later",
        "https://github.com/vllm-project/vllm-gaudi/pull/1794",
        "The scheduler and the runner keep them.",
    ),
    Fault(
        "ngram_drafts",
        "n-gram speculation gives wrong tokens, and a sampled request kills the engine.",
        "0.19.1 and later",
        "none known",
        "The runner neither pads over the cache nor needs greedy requests.",
    ),
)

FAULTS = MODEL_FAULTS + _RUNNER_FAULTS

"""The one log line that says what the plugin changed and what that saves."""

from torch import nn

from hpu_tp import bridge
from hpu_tp.integrations import extension
from hpu_tp.integrations.vllm.communicator import HpuTpCommunicator
from hpu_tp.integrations.vllm.minimax import AppliedNorms

_NORM_COLLECTIVES = {"split": 2, "fused": 1, "replicated": 0, "adaptive": 0}


def describe(
    model: nn.Module, communicator: HpuTpCommunicator | None, norms: AppliedNorms | None, groups_dispatch: bool
) -> str:
    """Call it once the model has gone through `optimize`, since a plan may be for another."""
    if communicator is None:
        sentences = [f"hpu_tp: {type(model).__name__} is not tensor-parallel, so it has no all-reduces to improve."]
    else:
        sentences = _about_tensor_parallelism(model, communicator, norms)
    if groups_dispatch:
        sentences.append("Where vllm-gaudi dispatches tokens to experts, its three gathers share a launch.")
    return " ".join(sentences)


def _about_tensor_parallelism(
    model: nn.Module, communicator: HpuTpCommunicator, norms: AppliedNorms | None
) -> list[str]:
    settings = communicator.hpu_tp.settings
    mode = communicator.hpu_tp.mode
    reason = "" if mode == communicator.settings.mode else " (the plan does not fit)"
    sentences = [
        f"hpu_tp: mode {mode}{reason}, for {type(model).__name__} at TP={communicator.hpu_tp.size}.",
        f"It replaces all_reduce, all_gather and gather of {communicator.platform_class.__name__}.",
        _about_breaks(mode),
    ]
    if settings.wire == "bf16":
        sentences.append("Hidden states that would be summed as fp32 are rounded to bf16 first.")
    if norms is not None:
        sentences += _about_norms(norms)
    if chunking := extension.row_parallel_chunking():
        sentences.append(
            f"From {chunking.tokens} tokens on, VLLM_ROW_PARALLEL_CHUNKS={chunking.chunks} keeps its own all-reduces."
        )
    return sentences


def _about_breaks(mode: str) -> str:
    state = bridge.state()
    if state is not bridge.State.LAZY_COLLECTIVES:
        return f"There are no graph breaks to save ({state.value})."
    if mode == "safe":
        return "Each keeps its graph break; an all-reduce of a view takes 2 launches instead of 3."
    return "Each takes 1 launch instead of 2 or 3, wherever its graph break can go."


def _about_norms(applied: AppliedNorms) -> list[str]:
    norm, stock = applied.norm, applied.stock_collectives
    now = _NORM_COLLECTIVES[norm.strategy] * applied.layers
    cost = f"{now} all-reduces per forward pass"
    if norm.strategy == "adaptive":
        cost += f" up to {norm.max_replicated_tokens} tokens and {applied.layers} above"
    if stock is not None:
        cost += f", instead of {stock * applied.layers}"
    sentences = [f"The q/k norm is {norm.strategy} in {applied.layers} layers: {cost}."]
    if norm.needs_full_projections:
        sentences.append(f"That takes {applied.extra_bytes / 2**20:.1f} MiB more weights on each rank.")
    if stock is None:
        sentences.append("This corrects the stock model, which normalises each rank's heads alone.")
    return sentences

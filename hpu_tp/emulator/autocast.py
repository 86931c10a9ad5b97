"""`torch.autocast("hpu")`: products (`mul` too), means and softmax run in the lower precision, and losses in fp32."""

import functools
from typing import Any

import torch

_LOWER = (
    "addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input "
    "dot dropout feature_dropout layer_norm leaky_relu linear log_softmax.int matmul mean mean.dim mm mul.Scalar "
    "mul.Tensor mv scaled_dot_product_attention softmax.int"
)
_FP32 = "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss kl_div l1_loss mse_loss nll_loss"
_KEY = "AutocastPrivateUse1"


def register(aten: torch.library.Library, every_namespace: torch.library.Library) -> None:
    torch.set_autocast_dtype("hpu", torch.bfloat16)
    every_namespace.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_LOWER, None), (_FP32, torch.float32)):
        for name in names.split():
            aten.impl(name, functools.partial(_run_cast, name, dtype), _KEY)


def _run_cast(name: str, dtype: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64:
            return value.to(dtype or torch.get_autocast_dtype("hpu"))
        return value

    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return operator(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

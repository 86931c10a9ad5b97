"""Runs an attention layer whose q/k norm spans all heads, and holds it against the plain maths.

That maths is: project, normalise, rotate, attend, project. A probe puts a stand-in in the place of each step but the
norm. The stand-ins note what they are given and return noise, so whatever `forward` does between them shows.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor

from hpu_tp.integrations.vllm import probing
from hpu_tp.integrations.vllm.attention import STEPS, norm_of, own_weights
from hpu_tp.integrations.vllm.hook_points import DeclinedError

Span = Literal["all ranks", "own heads", "unknown"]
Verdict = TypeVar("Verdict")


class Probe:
    """One call of a layer. Its tokens differ in size from rank to rank, and by up to `spread` times from the usual."""

    def __init__(self, layer: Any, leading: tuple[int, ...], spread: float = 2.0) -> None:
        self._layer = layer
        self._leading = leading
        self._spread = spread
        self._dtype = layer.q_norm.weight.dtype
        self._device = layer.q_norm.weight.device
        self._generator = torch.Generator().manual_seed(probing.tensor_parallel_group().rank_in_group)
        width = getattr(layer.qkv_proj, "base_layer", layer.qkv_proj).input_size
        tokens = torch.Size(leading).numel()
        last_position = getattr(layer, "max_position_embeddings", tokens) - 1
        # Only these two are the same on all ranks.
        self.positions = torch.linspace(last_position, 0, tokens, dtype=torch.float32).long().view(leading)
        self.hidden = (probing.noise(*leading, width) * spread).to(self._dtype)
        self.qkv = self._noise(layer.q_size + 2 * layer.kv_size)
        self.rotated = self._noise(layer.q_size), self._noise(layer.kv_size)
        self.attended = self._noise(layer.q_size)
        self.output = self._noise(width)
        self.given: dict[str, list[Tensor]] = {step: [] for step in STEPS}

    def _noise(self, width: int) -> Tensor:
        exponents = 2 * torch.rand(*self._leading, 1, generator=self._generator) - 1
        return (torch.randn(*self._leading, width, generator=self._generator) * self._spread**exponents).to(self._dtype)

    def run(self, real_step: str = "") -> Tensor:
        """Returns the layer's output, and fills `given`. The step that is named runs as it is."""
        results = {
            "qkv_proj": (self.qkv.to(self._device), None),
            "rotary_emb": tuple(x.to(self._device) for x in self.rotated),
            "attn": self.attended.to(self._device),
            "o_proj": (self.output.to(self._device), None),
        }
        results.pop(real_step, None)
        with probing.undisturbed(self._layer), self._standing_in(results):
            hidden = self.hidden.to(self._device)
            if real_step == "qkv_proj":
                self.qkv = self._layer.qkv_proj(hidden)[0].cpu()
            return self._layer(positions=self.positions.to(self._device), hidden_states=hidden).cpu()

    @contextlib.contextmanager
    def _standing_in(self, results: Mapping[str, Any]) -> Iterator[None]:
        def stand_in(step: str) -> Any:
            def note(*args: Any, **kwargs: Any) -> Any:
                self.given[step] += [x.cpu() if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
                return results[step]

            return patch.object(getattr(self._layer, step), "forward", note)

        with contextlib.ExitStack() as undo:
            for step in results:
                undo.enter_context(stand_in(step))
            yield

    def split(self) -> tuple[Tensor, ...]:
        return self.qkv.split([self._layer.q_size, self._layer.kv_size, self._layer.kv_size], dim=-1)

    def mean_squares(self) -> Tensor:
        """Of this rank's q and k: [2, token, 1]."""
        return torch.stack([mean_square(x) for x in self.split()[:2]])

    def rotates_norm_by(self, mean_squares: Tensor) -> bool:
        layer = self._layer
        rotated = self.given["rotary_emb"][1:3]
        if len(rotated) != 2:
            raise DeclinedError("its q and k cannot be seen on their way to rotary_emb")
        epsilons = layer.q_norm.variance_epsilon, layer.k_norm.variance_epsilon
        weights = own_weights(layer, norm_of(layer))
        return all(map(is_normalised, rotated, self.split(), mean_squares, weights, epsilons))


def mean_square(x: Tensor) -> Tensor:
    return probing.rows_on_host(x).pow(2).mean(dim=-1, keepdim=True)


def is_normalised(result: Tensor, x: Tensor, mean_square: Tensor, weight: Tensor, eps: float) -> bool:
    """Whether `result` is the plain RMS norm of `x`, but for rounding."""
    expected = probing.rows_on_host(x) * torch.rsqrt(mean_square + eps) * weight.detach().cpu().float()
    return probing.is_close(probing.rows_on_host(result), expected, max(1e-4, 2 * torch.finfo(x.dtype).eps))


def span_of_norm(layer: Any, real_step: str = "") -> Span:
    """Over what q and k have been normalised when they reach the rotation."""

    def observe(leading: tuple[int, ...]) -> Probe:
        probe = Probe(layer, leading)
        try:
            probe.run(real_step)
        except Exception:
            # Whatever follows the rotation is no concern here, and may need a real batch.
            if not probe.given["rotary_emb"]:
                raise
        return probe

    def judge(probe: Probe, mean_squares: Tensor) -> Span:
        if probe.rotates_norm_by(mean_squares):
            return "all ranks"
        return "own heads" if probe.rotates_norm_by(probe.mean_squares()) else "unknown"

    spans = set(_judged_on_each_rank(lambda: probing.in_its_layout(observe, 1, 32), judge))
    return spans.pop() if len(spans) == 1 else "unknown"


def is_plain(layer: Any, batch: int, length: int) -> bool:
    """Whether `forward` does the plain maths and nothing else, on values from very small to very large."""

    def observe(leading: tuple[int, ...]) -> Probe:
        probe = Probe(layer, leading, spread=1000)
        probe.given["caller"] = [probe.run()]
        return probe

    return all(_judged_on_each_rank(lambda: probing.in_its_layout(observe, batch, length), _only_hands_on))


def _only_hands_on(probe: Probe, mean_squares: Tensor) -> bool:
    expected = {
        "qkv_proj": [probe.hidden],
        "rotary_emb": [probe.positions, *probe.given["rotary_emb"][1:3]],
        "attn": [*probe.rotated, probe.split()[2]],
        "o_proj": [probe.attended],
        "caller": [probe.output],
    }
    for step, tensors in expected.items():
        if len(probe.given[step]) != len(tensors) or not all(map(torch.equal, probe.given[step], tensors)):
            return False
    return probe.rotates_norm_by(mean_squares)


def _judged_on_each_rank(observe: Callable[[], Probe], judge: Callable[[Probe, Tensor], Verdict]) -> list[Verdict]:
    """`judge` gets this rank's probe, and the mean squares over all ranks."""
    group = probing.tensor_parallel_group()
    probe: Probe

    def own_mean_squares() -> Tensor:
        nonlocal probe
        with probing.plain_collectives():
            probe = observe()
        return probe.mean_squares()

    mean_squares = torch.stack(probing.on_each_rank(own_mean_squares, group)).mean(dim=0)
    return probing.on_each_rank(lambda: judge(probe, mean_squares), group)

"""Compares outputs: exactly where the baseline repeats itself, and within a tolerance where the arithmetic differs."""

import re
from collections.abc import Sequence

import numpy as np

from hpu_tp.checks.verify.outputs import Output, Piece

NOISE_FACTOR = 4
TOP_K = 5
LEAST_TOP_K_AGREEMENT = 0.8
_ROUNDING_IN_TEXT = 1e-3
"""A printed number that varies by more than this is a time or the like, not a rounded result."""
_ROUNDING_IN_TENSORS = 0.05
_LARGEST_IGNORED_TENSOR = 16
_CORRUPTION, _LARGEST_CORRUPTION = 2**-10, 2**-4
_LONGEST_QUOTE = 60
_MOST_QUOTES = 3
_PRINTED_NAN = re.compile(r"\bnan\b", re.IGNORECASE)


class Baseline:
    """Learns from two runs of the same thing which parts are exact, which are noisy, and which mean nothing."""

    def __init__(self, first: Output, second: Output) -> None:
        self._own_logs = [part for part in first.values() if part.is_own_log]
        first, second = _without_own_logs(first), _without_own_logs(second)
        self._timings = {key: _timings_in(part, second[key]) for key, part in first.items() if key in second}
        self.output, second = self.without_timings(first), self.without_timings(second)
        self.noise: dict[str, float] = {}
        self._ignored: list[Piece] = []
        self._allowed: dict[str, float] = {}
        self._known = first.keys() | second.keys()
        self._only_second = [part for key, part in second.items() if key not in first]
        self._varying_lines = max(len(self._only_second), len(first.keys() - second.keys()))
        self._unjudged: dict[str, Piece] = {}
        for key, part in self.output.items():
            gap = _gap(part, second[key]) if key in second else np.inf
            if gap > (_ROUNDING_IN_TENSORS if part.text is None else _ROUNDING_IN_TEXT):
                self._ignored.append(part)
            elif gap:
                self.noise[key] = gap
                self._allowed[key] = max(NOISE_FACTOR * gap, 0 if part.text is None else _ROUNDING_IN_TEXT)
            else:
                self._allowed[key] = 0

    @property
    def compared(self) -> Output:
        return {key: self.output[key] for key in self._allowed}

    @property
    def flaw(self) -> str | None:
        """Why no candidate can be judged by this output, if none can."""
        for part in self.output.values():
            if part.values.size and np.isnan(part.values).all():
                return f"{part.name} holds nothing but NaN, so the workload is wrong as it is"
        lost_tensor = any(part.text is None and part.values.size > _LARGEST_IGNORED_TENSOR for part in self._ignored)
        has_numbers = any(part.values.size for part in self.compared.values())
        has_words = bool(self._allowed) and not any(part.values.size for part in self._ignored)
        repeats = (has_numbers or has_words) and not lost_tensor
        return None if repeats else "seed the workload, so that its results repeat"

    @property
    def corruption_size(self) -> float:
        """Small, so that an output which shows it would show a real fault too, but well above the noise.

        Tokens change only at a near tie. So an output without fractions has to show a far smaller error, as a checksum
        does, lest it pass by luck.
        """
        noise = [self._allowed[key] for key, part in self.compared.items() if _has_fractions(part)]
        return min(max(_CORRUPTION, 16 * min(noise)), _LARGEST_CORRUPTION) if noise else _CORRUPTION / 64

    def describe(self) -> list[str]:
        """What is compared, and everything that is not."""
        told = [f"{len(self._allowed) - len(self.noise)} of {len(self.output)} parts of the output bit for bit"]
        if self.noise:
            largest = max(self.noise.values())
            told.append(f"{len(self.noise)} vary by up to {largest:.1e}, and may vary {NOISE_FACTOR} times as much")
        compared = self.compared
        left_out = {
            "left out, for varying between the runs": self._ignored + self._only_second,
            "left out, as hpu_tp's own log": self._own_logs,
            "compared without the numbers that vary widely": [
                part for key, part in compared.items() if self._timings[key] is not None
            ],
            "compared without the time of day": [part for part in compared.values() if part.has_clock_time],
            "with NaN, where no fault can show": [part for part in compared.values() if _has_nan(part)],
        }
        return told + [f"{reason}: {_listed(parts)}" for reason, parts in left_out.items() if parts]

    def take_unjudged(self) -> list[str]:
        """Describes what the outputs since the last call held that had nothing to be compared with."""
        parts, self._unjudged = list(self._unjudged.values()), {}
        return [f"left out, as hpu_tp's own log or in place of lines that vary: {_listed(parts)}"] if parts else []

    def without_timings(self, output: Output) -> Output:
        tamed = dict(output)
        for key, part in output.items():
            if (mask := self._timings.get(key)) is not None:
                tamed[key] = part._replace(values=np.where(mask, 0, part.values))
        return tamed

    def difference(self, output: Output, *, partial: bool = False) -> str | None:
        """Describes the first part that differs by more than its own noise. A `partial` output may lack parts."""
        output = self.without_timings(output)
        unknown = {key: part for key, part in output.items() if key not in self._known}
        strangers = list(_without_own_logs(unknown).values())
        for key, allowed in self._allowed.items():
            expected = self.output[key]
            if key not in output and not partial:
                return f"{_quoted(expected)} is missing" + "".join(f", and {_quoted(p)} is new" for p in strangers[:1])
            if key in output and _gap(expected, output[key]) > allowed:
                return _describe(expected, output[key])
        if len(strangers) > self._varying_lines:
            return f"{_listed(strangers)} {'is' if len(strangers) == 1 else 'are'} new"
        self._unjudged.update(unknown)
        return None


def closeness(expected: Output, actual: Output, tolerance: float) -> tuple[bool, str]:
    """Whether `actual` is `expected` up to rounding, and the figures that say so.

    Logits are judged together, since rounding can change the choice of expert for a single token.
    """
    errors, logits = [0.0], []
    for key, part in expected.items():
        other = actual.get(key)
        if other is None:
            return False, f"{_quoted(part)} is missing"
        if other.values.shape != part.values.shape:
            return False, _describe(part, other)
        if _holds_logits(key, part):
            logits.append((part, other))
        elif _gap(part, other):
            errors.append(_error(part, other))
            if not errors[-1] <= tolerance:
                return False, f"{_describe(part, other)}, beyond the tolerance of {tolerance:g}"
    if not logits:
        return True, f"relative error {max(errors):.1e} (limit {tolerance:g})"

    joined = [Piece("", np.concatenate([pair[side].values.ravel() for pair in logits])) for side in (0, 1)]
    error = np.max([_error(*joined), *errors])
    agreement = np.concatenate([_top_k_agreement(a.values, b.values) for a, b in logits]).mean()
    divergence = np.concatenate([_kl_divergence(a.values, b.values) for a, b in logits]).mean()
    most_divergence = 5 * tolerance**2
    ok = bool(error <= tolerance and agreement >= LEAST_TOP_K_AGREEMENT and divergence <= most_divergence)
    figures = (
        f"relative RMS error {error:.1e} (limit {tolerance:g}), "
        f"top-{TOP_K} agreement {agreement:.1%} (at least {LEAST_TOP_K_AGREEMENT:.0%}), "
        f"KL divergence {max(divergence, 0):.1e} (limit {most_divergence:.1g})"
    )
    first = [a.name for a, b in logits if not ok and not _error(a, b) <= tolerance][:1]
    return ok, figures + "".join(f". The first to differ: {name}" for name in first)


def _without_own_logs(output: Output) -> Output:
    return {key: part for key, part in output.items() if not part.is_own_log}


def _has_fractions(part: Piece) -> bool:
    return part.values.dtype.kind == "f" and bool((part.values[np.isfinite(part.values)] % 1).any())


def _has_nan(part: Piece) -> bool:
    return bool(np.isnan(part.values).any() or _PRINTED_NAN.search(part.text or ""))


def _holds_logits(key: str, part: Piece) -> bool:
    """The key includes the file's name, so the tokens in `logits.npz` are told apart by their type."""
    is_named_so = "logit" in key.lower() or "logprob" in key.lower()
    return is_named_so and part.text is None and part.values.size > 1 and part.values.dtype.kind == "f"


def _timings_in(first: Piece, second: Piece) -> np.ndarray | None:
    """The numbers that vary widely in a line that also holds a steady result, as in `loss 0.53 after 1.27 s`."""
    if first.text is None or first.values.tobytes() == second.values.tobytes():
        return None
    varies = ~np.isclose(first.values, second.values, rtol=_ROUNDING_IN_TEXT, atol=0)
    steady = first.values[~varies]
    holds_result = (steady % 1).any() or len(steady) > 2 * varies.sum()
    return varies if holds_result and varies.any() else None


def _gap(expected: Piece, actual: Piece) -> float:
    """0 only for equal bits. Otherwise the largest difference, relative to the tensor's scale or to each number."""
    a, b = expected.values, actual.values
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return np.inf
    if a.tobytes() == b.tobytes():
        return 0
    if a.dtype.kind == "f" and (both_nan := np.isnan(a) & np.isnan(b)).any():  # The bits of a NaN mean nothing.
        return _gap(expected._replace(values=a[~both_nan]), actual._replace(values=b[~both_nan]))
    a, b = a.astype(np.float64), b.astype(np.float64)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0) if expected.text is None else np.maximum(np.abs(a), np.abs(b))
    with np.errstate(all="ignore"):
        gap = np.where(a == b, 0, np.abs(a - b) / scale).max()
    return np.inf if np.isnan(gap) else max(float(gap), float(np.finfo(np.float64).tiny))


def _error(expected: Piece, actual: Piece) -> float:
    a, b = expected.values.astype(np.float64), actual.values.astype(np.float64)
    with np.errstate(all="ignore"):
        differences = np.where(a == b, 0, a - b)
        if expected.text is not None:
            return float((np.abs(differences) / np.maximum(np.abs(a), 1)).max())
        return float(np.linalg.norm(differences) / np.linalg.norm(a[np.isfinite(a)])) if differences.any() else 0


def _top_k_agreement(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    a, b = (np.argsort(x.reshape(-1, x.shape[-1]), kind="stable")[:, -TOP_K:] for x in (expected, actual))
    return (a[:, :, None] == b[:, None, :]).any(axis=2).mean(axis=1)


def _kl_divergence(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        rows = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (expected, actual))
        p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in rows)
        return np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(axis=1)


def _listed(parts: Sequence[Piece]) -> str:
    more = f" and {len(parts) - _MOST_QUOTES} more" if len(parts) > _MOST_QUOTES else ""
    return ", ".join(map(_quoted, parts[:_MOST_QUOTES])) + more


def _quoted(part: Piece) -> str:
    return part.name if part.text is None else f"{part.name} ({_shortened(part.text)!r})"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _describe(expected: Piece, actual: Piece) -> str:
    a, b = expected.values, actual.values
    if actual.text is not None:
        worst = np.abs(a - b).argmax()
        return f"{_quoted(expected)} has {b[worst]:.15g} in place of {a[worst]:.15g}"
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return f"{expected.name}: {a.dtype}{list(a.shape)} became {b.dtype}{list(b.shape)}"
    with np.errstate(all="ignore"):
        largest = np.where(a == b, 0, np.abs(a.astype(np.float64) - b)).max()
    return f"{expected.name}: {np.count_nonzero(a != b)} of {a.size} values differ, by up to {largest:.2g}"

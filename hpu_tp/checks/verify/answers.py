"""Judges vLLM's answers by their log-probabilities: against what was asked, and against another engine's."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpu_tp.checks.verify.outputs import Output

GREEDY = "greedy"
"""Starts the name of each request that simply takes the likeliest token."""
ONLY_DIGITS = "[0-9]{200}"
"""A grammar that no short answer completes, so that the answer's length is known."""

_LEAST_SHARE_COMPARED = 0.1
_LEAST_OVERLAP = 1 / 3
_NO_DIFFERENCE = 1e-4
_SLACK = 0.07  # A sampler may compute in bf16.
_LEAST_LOGPROB = -80.0  # Taken for a biased token that is not among the likeliest.
_IMPOSSIBLE = 1e-9
_TOO_LUCKY = 1e-6
_LABELS = ("the tokens of ", "the log-probabilities of ", "the likeliest tokens of ")


class Answer(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray
    """[step, rank], like the next."""
    likeliest: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[int], steps: Sequence[Mapping[int, float]], width: int) -> "Answer":
        rows = []
        for step in steps:
            ranked = sorted(((logprob, token) for token, logprob in step.items()), reverse=True)
            rows.append((ranked + [(np.nan, -1)] * width)[:width])  # A step that has gone wrong may have fewer.
        table = np.array(rows)
        return cls(np.array(tokens), table[..., 0], table[..., 1].astype(int))

    def logprob(self, step: int, token: int) -> float:
        """NaN for one that is not among the likeliest."""
        found = self.logprobs[step][self.likeliest[step] == token]
        return float(found[0]) if len(found) else math.nan


def usual_tolerance(is_quantized: bool) -> float:
    """Of the mean difference between log-probabilities. A near tie has a gap of at most twice that.

    With FP8, users of Gaudi 2 have seen a change of batch flip tokens at gaps of up to 0.58.
    """
    return 0.3 if is_quantized else 0.1


def as_arrays(answers: Mapping[str, Answer]) -> dict[str, np.ndarray]:
    return {label + name: answer[index] for index, label in enumerate(_LABELS) for name, answer in answers.items()}


def answers_in(output: Output) -> dict[str, Answer]:
    names = [key.removeprefix(_LABELS[0]) for key in output if key.startswith(_LABELS[0])]
    return {name: Answer(*(output[label + name].values for label in _LABELS)) for name in names}


def agreement(expected: Mapping[str, Answer], actual: Mapping[str, Answer], tolerance: float) -> tuple[bool, str]:
    """Whether they differ only by rounding, over enough steps to tell, and the figures that say so."""
    errors = []
    for name, answer in expected.items():
        if problem := disagreement(answer, actual[name], tolerance, is_greedy=name.startswith(GREEDY)):
            return False, f"in the {name}, {problem}"
        errors.append(_distances(answer, actual[name]))
    error = np.concatenate(errors)
    total = sum(len(answer.tokens) for answer in expected.values())
    told = (
        f"log-probabilities differ by {error.mean():.1e} on average (limit {tolerance:g}), "
        f"in the {len(error)} of {total} steps that follow the same tokens"
    )
    # A request's first step follows its prompt, and so is always compared.
    if len(error) - len(expected) < _LEAST_SHARE_COMPARED * (total - len(expected)):
        return False, f"{told}, which are too few to tell"
    return bool(error.mean() <= tolerance), told


def disagreement(ours: Answer, theirs: Answer, tolerance: float, *, is_greedy: bool) -> str | None:
    """What rounding cannot explain. It may change a token, after which the two have different contexts."""
    if len(ours.tokens) != len(theirs.tokens):
        return f"there are {len(theirs.tokens)} tokens in place of {len(ours.tokens)}"
    distances = _distances(ours, theirs)
    if not distances.mean() <= 2 * tolerance:
        return f"log-probabilities differ by {distances.mean():.1e} on average (limit {2 * tolerance:g} in one request)"
    # Where all tokens are about as likely, even unrelated answers have similar numbers.
    steps = len(distances)
    overlap = np.mean(_matches(ours, theirs, steps).any(axis=2), where=np.isfinite(ours.logprobs[:steps]))
    if overlap < _LEAST_OVERLAP:
        return f"only {overlap:.0%} of the likeliest tokens are the same"

    step = steps - 1
    our_token, their_token = ours.tokens[step], theirs.tokens[step]
    if our_token == their_token:
        return None
    change = f"step {steps} gives token {their_token} in place of {our_token}"
    if not is_greedy:
        return None if distances[step].max() > _NO_DIFFERENCE else f"{change}, from the same log-probabilities"
    our_gap = ours.logprob(step, our_token) - ours.logprob(step, their_token)
    their_gap = theirs.logprob(step, their_token) - theirs.logprob(step, our_token)
    is_near_tie = our_gap >= 0 and their_gap >= 0 and (our_gap + their_gap) / 2 <= 2 * tolerance
    return None if is_near_tie else f"{change}, which was no near tie"


def _matches(ours: Answer, theirs: Answer, steps: int) -> np.ndarray:
    """[step, our rank, their rank]."""
    return ours.likeliest[:steps, :, None] == theirs.likeliest[:steps, None, :]


def _distances(ours: Answer, theirs: Answer) -> np.ndarray:
    """[step, rank], up to the first other token. One that the other side lacks is no likelier than its last."""
    steps = min(1 + int(np.cumprod(ours.tokens == theirs.tokens).sum()), len(ours.tokens))
    logprobs, others = ours.logprobs[:steps], theirs.logprobs[:steps]
    matches = _matches(ours, theirs, steps)
    found = np.take_along_axis(others, matches.argmax(axis=2), axis=1)
    matched = np.where(matches.any(axis=2), found, np.minimum(others[:, -1:], logprobs))
    return np.abs(np.subtract(logprobs, matched, where=logprobs != matched, out=np.zeros_like(logprobs)))


def broken_option(
    options: Mapping[str, Any], tokens: Sequence[int], steps: Sequence[Mapping[int, float]], text: str
) -> str | None:
    """How an answer defies its sampling options. Each step has the likeliest tokens, and the one that was taken."""
    if options.get("regex") == ONLY_DIGITS:
        return None if text.isascii() and text.isdigit() else f"{text!r} has more than the digits that it allows"
    if "repetition_penalty" in options:  # It scales the logits, which log-probabilities do not reveal.
        return None
    for number, (token, logprobs) in enumerate(zip(tokens, steps, strict=True)):
        if rule := _broken_rule(options, token, _scores(options, logprobs, tokens[:number])):
            return f"token {token} at step {number + 1} {rule}"
    if "top_k" in options and "top_p" not in options:
        always_likeliest = all(step[token] == max(step.values()) for token, step in zip(tokens, steps, strict=True))
        chance = math.prod(_share_among_top_k(options, step, [max(step.values())]) for step in steps)
        if always_likeliest and chance < _TOO_LUCKY:
            return "every token is the likeliest one, so nothing was sampled"
    return None


def _scores(options: Mapping[str, Any], logprobs: Mapping[int, float], earlier: Sequence[int]) -> dict[int, float]:
    scores = {token: logprobs[token] for token in options.get("allowed_token_ids", logprobs) if token in logprobs}
    for token in options.get("logit_bias", ()):
        scores.setdefault(token, _LEAST_LOGPROB)
    counts = Counter(earlier)
    for token in scores:
        scores[token] += options.get("logit_bias", {}).get(token, 0)
        if counts[token]:
            scores[token] -= options.get("presence_penalty", 0) + counts[token] * options.get("frequency_penalty", 0)
    return scores


def _broken_rule(options: Mapping[str, Any], token: int, scores: Mapping[int, float]) -> str | None:
    if not math.isfinite(own := scores.get(token, math.nan)):
        return "is not allowed, or has no log-probability"
    slack = _SLACK if options else 0
    better = [score for score in scores.values() if score > own + slack]
    if not better:
        return None
    if not (temperature := options.get("temperature")):
        return f"is not the best one, which leads by {max(better) - own:.2g}"
    if len(better) >= options.get("top_k", math.inf):
        return f"is outside top_k={options['top_k']}"
    if "top_p" in options and _share_among_top_k(options, scores, better) > options["top_p"] + _SLACK:
        return f"is outside top_p={options['top_p']}"
    share_of_best = math.exp((own + slack - max(better)) / temperature)
    if share_of_best < options.get("min_p", 0):
        return f"is below min_p={options['min_p']}"
    if share_of_best < _IMPOSSIBLE:
        return f"is all but impossible at temperature {temperature}"
    return None


def _share_among_top_k(options: Mapping[str, Any], scores: Mapping[int, float], some: Sequence[float]) -> float:
    ranked = np.sort(list(scores.values()))[::-1]
    kept = ranked[ranked >= ranked[: options["top_k"]][-1]]
    some_weight, kept_weight = (np.exp((x - ranked[0]) / options["temperature"]).sum() for x in (np.array(some), kept))
    return float(some_weight / kept_weight)

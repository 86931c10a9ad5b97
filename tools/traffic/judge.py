"""Holds an answer to transformers' logits, with each of vLLM's rules applied here anew, one token at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from tools.runner.checkpoints import END_OF_SEQUENCE, VOCABULARY
from tools.traffic.player import Answer, Logprobs
from tools.traffic.requests import END_THINKING, THINK, Request, tokens_of

TOLERANCE = 1e-4
"""For a log-probability in fp32. Where a choice is closer than this, either side is right."""


def fault_in(
    answer: Answer, request: Request, settings: dict[str, Any], logits: Tensor, noise: Tensor | None, mode: str
) -> str | None:
    """`logits` are those of each position of the prompt and the answer. `mode` is the engine's `logprobs_mode`."""
    prompt = request.prompt
    if "prompt_logprobs" in settings:
        if len(answer.prompt_logprobs) != len(prompt) - 1:
            return f"it has {len(answer.prompt_logprobs)} prompt log-probabilities"
        for at, reported in enumerate(answer.prompt_logprobs):
            scores = logits[at].log_softmax(-1)
            if not _reports(reported, scores, prompt[at + 1], settings["prompt_logprobs"]):
                return f"prompt log-probability {at} is {reported}"
    wants_logprobs = "logprobs" in settings or "logprob_token_ids" in settings
    if len(answer.logprobs) != len(answer.tokens) * wants_logprobs:
        return f"it has {len(answer.logprobs)} log-probabilities"
    for at, token in enumerate(answer.tokens):
        raw = logits[len(prompt) - 1 + at].double()
        if request.grammar:
            raw = _only(raw, tokens_of(request.grammar[at]) if at < len(request.grammar) else [END_OF_SEQUENCE])
        scores = _adjusted(raw, settings, prompt, answer.tokens[:at])
        sure, possible = (_truncated(scores, settings, slack) for slack in (-TOLERANCE, TOLERANCE))
        if possible[token] == -math.inf:
            return f"token {at} is {token}, which its settings forbid"
        if noise is not None or not settings["temperature"]:
            luck = torch.zeros(VOCABULARY) if noise is None else -noise[at].log()
            if possible[token] + luck[token] < (sure + luck).max() - TOLERANCE / (settings["temperature"] or 1):
                return f"token {at} is {token}, and not {(sure + luck).argmax()}"
        if wants_logprobs and (mode.startswith("raw") or torch.equal(sure, possible)):
            scores = raw if mode.startswith("raw") else sure
            scores = scores.log_softmax(-1) if mode.endswith("logprobs") else scores
            wanted = settings.get("logprob_token_ids") or settings["logprobs"]
            if not _reports(answer.logprobs[at], scores, token, wanted):
                return f"log-probability {at} is {answer.logprobs[at]}, and token {token} has {scores[token]}"
    return _wrong_end(answer, request, settings)


def _only(scores: Tensor, tokens: list[int]) -> Tensor:
    kept = torch.full_like(scores, -math.inf)
    kept[tokens] = scores[tokens]
    return kept


def _text(tokens: list[int]) -> str:
    return "".join(chr(token + ord("!")) for token in tokens)


def _adjusted(raw: Tensor, settings: dict[str, Any], prompt: list[int], output: list[int]) -> Tensor:
    temperature = settings["temperature"] or 1
    scores = raw.clone()
    for token, bias in settings.get("logit_bias", {}).items():
        scores[token] += bias
    repetition = settings.get("repetition_penalty", 1)
    seen = list({*prompt, *output})
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
    for token in set(output):
        scores[token] -= settings.get("frequency_penalty", 0) * output.count(token) + settings.get(
            "presence_penalty", 0
        )
    if (budget := settings.get("thinking_token_budget")) is not None:
        thought = _text(prompt + output).rpartition(THINK)[2]
        if END_THINKING not in thought and len(thought) >= budget:
            written = max(size for size in range(len(END_THINKING)) if thought[budget:].endswith(END_THINKING[:size]))
            return _only(scores, tokens_of(END_THINKING[written])) / temperature
    scores = _only(scores, settings.get("allowed_token_ids", list(range(VOCABULARY))))
    for word in settings.get("bad_words", []):
        if _text(output).endswith(word[:-1]):
            scores[tokens_of(word[-1])] = -math.inf
    if len(output) < settings.get("min_tokens", 0):
        scores[[END_OF_SEQUENCE, *settings.get("stop_token_ids", [])]] = -math.inf
    return scores / temperature


def _truncated(scores: Tensor, settings: dict[str, Any], slack: float) -> Tensor:
    """With `slack` above 0 it keeps the tokens that are just at a limit, and below 0 it drops them."""
    margin = slack / (settings["temperature"] or 1)
    scores = scores.clone()
    if "min_p" in settings:
        scores[scores + margin < scores.max() + math.log(settings["min_p"])] = -math.inf
    others_above = (scores[None] > scores[:, None] + margin).fill_diagonal_(False)
    if "top_k" in settings:
        scores[others_above.sum(1) >= settings["top_k"]] = -math.inf
    if "top_p" in settings and scores.max() > -math.inf:
        scores[others_above.double() @ scores.softmax(-1) >= settings["top_p"] + slack] = -math.inf
    return scores


def _reports(reported: Logprobs, scores: Tensor, token: int, wanted: int | list[int]) -> bool:
    """`wanted` is the number of best tokens, -1 for all, or a list of tokens."""
    if token not in reported:
        return False
    values = torch.tensor([value for value, _ in reported.values()], dtype=scores.dtype)
    if not torch.allclose(values, scores[list(reported)], rtol=TOLERANCE, atol=TOLERANCE):
        return False
    if isinstance(wanted, list):
        return set(reported) == {token, *wanted}
    count = VOCABULARY if wanted == -1 else wanted
    best = values.sort(descending=True).values[:count]
    if len(reported) not in (count, count + 1):
        return False
    above, level = (scores > scores[token] + TOLERANCE).sum(), (scores >= scores[token] - TOLERANCE).sum()
    has_rank = bool(above < reported[token][1] <= level)
    return has_rank and torch.allclose(best, scores.topk(count).values, rtol=TOLERANCE, atol=TOLERANCE)


def _wrong_end(answer: Answer, request: Request, settings: dict[str, Any]) -> str | None:
    stops = settings.get("stop_token_ids", []) + [END_OF_SEQUENCE] * (not settings.get("ignore_eos"))
    reason = None
    for length, token in enumerate(answer.tokens, start=1):
        if reason:
            return f"it goes on after token {length - 1}"
        text = _text([each for each in answer.tokens[:length] if each != END_OF_SEQUENCE])
        if token in stops or text.endswith(tuple(settings.get("stop", ()))):
            reason = "stop"
        elif length >= settings["max_tokens"]:
            reason = "length"
    if answer.finish_reason == reason and (reason or request.aborts_after is not None):
        return None
    if answer.finish_reason == "abort" and request.aborts_after is not None:
        return None
    return f"it ends for the reason {answer.finish_reason}, and not {reason}"

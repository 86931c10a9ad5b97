"""Makes up requests as agents send them, but denser: they share prefixes, repeat each other and mix all settings."""

import random
import string
from dataclasses import dataclass
from typing import Any

from tools.runner.checkpoints import END_OF_SEQUENCE, VOCABULARY

BLOCK = 128
CONTEXT = 3 * BLOCK
THINK, END_THINKING = "<t", "/t>"
_LETTERS = "abcd"  # So few that bad words, stop strings and n-gram drafts often match.


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    settings: dict[str, Any]
    """For vLLM's SamplingParams."""
    grammar: tuple[str, ...] = ()
    """The characters that each place of the output may hold. Then it must end."""
    joins_after: int = 0
    """Steps after the request before it."""
    aborts_after: int | None = None
    """Steps after it has joined."""
    resets_cache: bool = False
    """Whether all running requests are preempted as it joins, and the prefix cache emptied."""


def tokens_of(text: str) -> list[int]:
    """The sample model's tokenizer has the printable characters first, in order."""
    return [ord(character) - ord("!") for character in text]


def make_requests(count: int, seed: int, *, speculating: bool = False) -> list[Request]:
    """vLLM refuses `min_p` and `logit_bias` on a server that speculates."""
    choose = random.Random(seed)
    requests: list[Request] = []
    prefixes: list[list[int]] = []
    while len(requests) < count:
        if len(requests) % 8 == 0:  # A new prefix often joins twice in one step, before anyone has computed it.
            prefixes = [_words(choose, BLOCK), _words(choose, 2 * BLOCK), []]
        prefix = choose.choice(prefixes)
        # Outputs that cross into a new block are what fills the cache, and so preempts requests.
        prompt = prefix + _words(choose, choose.choice([choose.randint(1, 20), choose.randint(BLOCK - 12, BLOCK - 1)]))
        settings, grammar = _settings(choose, CONTEXT - len(prompt), speculating)
        if "thinking_token_budget" in settings:
            prompt[-3:] = tokens_of(THINK + "a")
        elif "stop" in settings:  # After a broken character, vLLM would look for the text in the prompt too.
            prompt[-1:] = tokens_of("x")
        aborts_after = choose.randint(0, 8) if choose.random() < 0.08 else None
        joins_after = choose.choice([0, 0, 0, 1, 2, 9])
        requests.append(Request(prompt, settings, grammar, joins_after, aborts_after, choose.random() < 0.02))
        if choose.random() < 0.1:
            requests.append(Request(prompt, settings, grammar, joins_after=choose.randint(0, 3)))
    return requests[:count]


def _words(choose: random.Random, count: int) -> list[int]:
    return choose.choices(choose.choice([range(END_OF_SEQUENCE), tokens_of(_LETTERS)]), k=count)


def _settings(choose: random.Random, room: int, speculating: bool) -> tuple[dict[str, Any], tuple[str, ...]]:
    length = min(choose.randint(1, 16), room)  # `vllm serve` refuses more than there is room for.
    settings: dict[str, Any] = {"max_tokens": length, "temperature": choose.choice([0, 0, 0.3, 1, 1.5])}
    letters = tokens_of(_LETTERS)

    def sometimes(chance: float, name: str, *values: Any) -> None:
        if choose.random() < chance:
            settings[name] = choose.choice(values)

    sometimes(0.4, "logprobs", 0, 1, 5, -1)
    sometimes(0.15, "prompt_logprobs", 0, 2)
    sometimes(0.15, "frequency_penalty", -0.5, 1.5)
    sometimes(0.15, "presence_penalty", -1.0, 1.0)
    sometimes(0.15, "repetition_penalty", 0.7, 1.8)
    if "logprobs" not in settings:
        sometimes(0.1, "logprob_token_ids", choose.sample(range(VOCABULARY), 3))
    if settings["temperature"]:
        sometimes(0.7, "seed", choose.randrange(2**31))
        sometimes(0.5, "top_k", 1, 3, 40, 200)
        sometimes(0.4, "top_p", 0.2, 0.95)
        sometimes(0.2 * (not speculating), "min_p", 0.3, 0.8)
        sometimes(0.1, "n", 2, 3)
    biases = {choose.choice(letters): 3.0, choose.randrange(VOCABULARY): -5.0, END_OF_SEQUENCE: choose.choice([0, 4.0])}
    sometimes(0.2 * (not speculating), "logit_bias", biases)
    if choose.random() < 0.15:  # Together with the settings below, a grammar could leave no token at all.
        return settings, tuple(choose.choices([_LETTERS, string.digits, "x"], k=choose.randint(1, 10)))
    few = [*letters, *tokens_of("e")]  # Nothing below forbids the last.
    sometimes(0.4, "allowed_token_ids", few, [*few, END_OF_SEQUENCE], choose.sample(range(VOCABULARY), 30))
    sometimes(0.25, "bad_words", ["aa", "bb"], ["cdc", "dd", "b"])
    sometimes(0.15, "stop_token_ids", letters[:1])
    sometimes(0.2, "min_tokens", choose.randint(1, length))
    sometimes(0.1, "ignore_eos", True)
    sometimes(0.08, "thinking_token_budget", 0, 2, 5)
    if "min_tokens" not in settings and not speculating:  # vLLM cuts a step's text at the string, but not its tokens.
        sometimes(0.08, "stop", ["ab"])
    return settings, ()

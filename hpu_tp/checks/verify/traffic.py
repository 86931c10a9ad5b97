"""The requests that `verify` and `tune` send to vLLM, as they join and leave its batch."""

import random
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpu_tp.checks.verify.answers import GREEDY, ONLY_DIGITS, Answer, broken_option, disagreement
from hpu_tp.checks.verify.workload import Check
from hpu_tp.checks.vllm_engine import MOST_LOGPROBS, Engine
from hpu_tp.errors import InputError

_LONGEST_PROMPT = 16384
_OWN_TOKENS = 4
_READER = f"{GREEDY} request that reads a shared prefix"
_READER_ALONE = f"{_READER}, sent alone"


@dataclass(frozen=True)
class Request:
    name: str
    joins_at: int
    """The step of its scene."""
    prompt: int
    tokens: int
    options: Mapping[str, Any] = field(default_factory=dict)
    """Of `Engine.add`."""
    shares_prefix: bool = False

    @property
    def repeats(self) -> bool:
        return "seed" in self.options or "temperature" not in self.options


def scenes(engine: Engine, first_prompt: int) -> list[list[Request]]:
    """Each starts on an idle engine. The first is the brief run, and so reaches every site that it can."""
    # It is cut in chunks, and too long for an HPU graph.
    longest = min(engine.config.scheduler_config.max_num_batched_tokens + 128, _LONGEST_PROMPT)
    seeded = {"temperature": 1.0, "top_k": 10, "top_p": 0.5, "seed": 1}
    repelling = {"temperature": 1.0, "seed": 2, "repetition_penalty": 1.5, "presence_penalty": 1.0}
    attracting = {"presence_penalty": -2.0, "frequency_penalty": -2.0}  # Unlike a penalty above 0, this always shows.
    allowed = {"allowed_token_ids": [11, 12, 13]}
    crowd = [
        Request(f"{GREEDY} request with a short prompt", 0, 5, 20),
        Request(f"{GREEDY} request that writes a shared prefix", 8, 252, 6, shares_prefix=True),
        Request(_READER, 8, 150, 4, shares_prefix=True),
        Request("seeded request with top_k and top_p", 10, 10, 6, seeded),
        Request("request with negative penalties", 10, 17, 10, attracting),
        Request("request with a grammar", 12, 24, 4, {"regex": ONLY_DIGITS}),
        Request("seeded request with penalties", 13, 31, 5, repelling),
        Request("request with allowed tokens", 13, 3, 3, allowed),
        Request("request with logit_bias", 14, 38, 3, {"logit_bias": {7: 100.0}}),
        Request(f"{GREEDY} request with a long prompt", 16, longest, 4),
    ]
    # These differ from run to run, so they share no batch with those that are compared.
    unseeded = [
        Request("request with top_k", 0, 7, 8, {"temperature": 2.0, "top_k": 10}),
        Request("request with min_p", 0, 9, 4, {"temperature": 1.0, "min_p": 0.8}),
        Request("request with a low temperature", 0, 11, 4, {"temperature": 0.02}),
    ]
    wanted = [
        [Request(f"{GREEDY} request that comes first", 0, first_prompt, 2)],
        crowd,
        [Request(_READER_ALONE, 0, 150, 4, shares_prefix=True)],
        unseeded,
    ]
    return [[request for request in scene if engine.accepts(request.options)] for scene in wanted]


class Run:
    """`answers` holds those of the requests that repeat."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.answers: dict[str, Answer] = {}
        self.steps = 0
        self._judged = 0
        self._faults: list[str] = []

    def play(self, scene: Sequence[Request]) -> Generator[str, None, None]:
        """Says how far it has come."""
        engine = self._engine
        engine.rewind()
        outputs = {}
        step = 0
        while engine.busy or step <= scene[-1].joins_at:
            for request in scene:
                if request.joins_at == step:
                    engine.add(request.name, self._prompt(request), request.tokens, MOST_LOGPROBS, **request.options)
            outputs.update({output.request_id: output.outputs[0] for output in engine.step()})
            step += 1
            yield f"step {self.steps + step}"
        self.steps += step
        for request in scene:
            self._take(request, outputs[request.name])

    def checks(self, tolerance: float) -> list[Check]:
        """These need no other engine to compare with, and so find faults that all modes share."""
        told = "; ".join(self._faults) or f"in all {self._judged} requests"
        checks = [Check("each token follows from its log-probabilities and its options", not self._faults, told)]
        if _READER_ALONE in self.answers:
            problem = disagreement(self.answers[_READER_ALONE], self.answers[_READER], tolerance, is_greedy=True)
            told = problem or "one that shares a prefix and a batch is answered as it is alone"
            checks.append(Check("a request does not depend on the others", problem is None, told))
        return checks

    def _prompt(self, request: Request) -> list[int]:
        engine = self._engine
        vocabulary = range(engine.vocab_size)
        length = min(request.prompt, engine.max_length - request.tokens)
        own = random.Random(f"{engine.replica} {request.prompt} {request.tokens}")
        if not request.shares_prefix:
            return own.choices(vocabulary, k=length)
        prefix = random.Random(engine.replica).choices(vocabulary, k=length - _OWN_TOKENS)
        return prefix + own.choices(vocabulary, k=_OWN_TOKENS)

    def _take(self, request: Request, output: Any) -> None:
        tokens = list(output.token_ids)
        if not tokens or len(output.logprobs or ()) != len(tokens):
            raise InputError(
                f"vLLM gave no log-probabilities for some steps of the {request.name}, so they cannot be checked: "
                "drop speculative decoding, or upgrade vllm-gaudi"
            )
        steps = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
        self._judged += 1
        if fault := broken_option(request.options, tokens, steps, output.text):
            self._faults.append(f"in the {request.name}, {fault}")
        if request.repeats:
            self.answers[request.name] = Answer.of(tokens, steps, MOST_LOGPROBS)

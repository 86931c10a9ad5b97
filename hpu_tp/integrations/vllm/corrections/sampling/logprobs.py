"""The log-probabilities of sampled tokens, each in the form that its request asks for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_tp.integrations.vllm.corrections.sampling.requests import Row
from hpu_tp.integrations.vllm.corrections.sampling.tables import Tables, padded

_USUAL_WIDTH = 20  # vLLM's default limit. All that stay within it share a graph.


class Entry(NamedTuple):
    """Of one sampled token, which comes first in both arrays."""

    tokens: np.ndarray
    values: np.ndarray
    rank: int


class Logprobs:
    """Starts the work on the device, and waits for it only in `read`."""

    def __init__(self, scores: Tensor, sampled: Tensor, rows: Sequence[Row], tables: Tables) -> None:
        self._rows = rows
        self._vocabulary = scores.shape[1]
        own = scores.gather(1, sampled.long())
        width = min(max(_USUAL_WIDTH, *map(self._count, rows)), self._vocabulary)
        # They are joined on the host: a Gaudi can misread integers that were joined and then narrowed.
        self._results = [sampled, own, (scores >= own).sum(-1), *scores.topk(width)]
        if any(row.request.logprob_tokens for row in rows):
            named = padded([row.request.logprob_tokens for row in rows], 0, torch.int64)
            self._results.append(scores.gather(1, tables.upload(named)))

    def read(self) -> list[Entry]:
        sampled, own, ranks, best_values, best_tokens, *named = (result.cpu().numpy() for result in self._results)
        entries = []
        for index, row in enumerate(self._rows):
            if wanted := row.request.logprob_tokens:
                tokens = np.array(wanted)
                values = named[0][index, : len(wanted)]
            else:
                tokens = best_tokens[index, : self._count(row)]
                values = best_values[index, : self._count(row)]
            entries.append(Entry(np.append(sampled[index], tokens), np.append(own[index], values), ranks[index]))
        return entries

    def _count(self, row: Row) -> int:
        count = row.request.params.logprobs or 0
        return self._vocabulary if count == -1 else count


def as_arrays(entries_by_slot: Sequence[Sequence[Entry]]) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]:
    """The fields of vLLM's LogprobsLists. vLLM reads no further in a row than its request has asked."""
    entries = [entry for entries in entries_by_slot for entry in entries]
    shape = len(entries), max(len(entry.tokens) for entry in entries)
    tokens = np.zeros(shape, np.int64)
    values = np.zeros(shape, np.float32)
    for index, entry in enumerate(entries):
        tokens[index, : len(entry.tokens)] = entry.tokens
        values[index, : len(entry.values)] = entry.values
    starts = np.cumsum([0, *map(len, entries_by_slot)]).tolist()
    return tokens, values, np.array([entry.rank for entry in entries]), starts

"""Verdicts while a step runs, for `auto`."""

import torch

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Access
from hpu_tp.analysis.operands import judge_operand
from hpu_tp.analysis.rules import Judgement
from hpu_tp.tracing.recorder import Recorder, current_stack

_THE_COLLECTIVE = Access("collective", 0)


class LiveAnalysis:
    """It leaves mark_step alone, so it takes some finished work for pending. That only makes it more careful."""

    def __init__(self) -> None:
        self._graph = LazyGraph(current_stack(), from_start=False)
        self._recorder = Recorder(self._graph.apply, locate=lambda: 0)

    def close(self) -> None:
        self._recorder.close()

    def judge(self, x: torch.Tensor) -> Judgement:
        """For a break before a blocking collective on `x`. The caller must make the break if the verdict is `keep`."""
        graph = self._graph
        if graph.queued or graph.staged_by is not None:
            judgement = Judgement("flushes-collective" if graph.queued else "stage-submission")
            self._recorder.emit(ev.Mark(0, 0))
            return judgement
        number = self._recorder.identify(x)
        dirty = judge_operand(graph, graph.tensors[number], _THE_COLLECTIVE, overwritten=True)
        return dirty or Judgement("clean-operand")

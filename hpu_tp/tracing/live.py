"""Verdicts while a step runs, for `auto`."""

from collections.abc import Callable

import torch

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Access
from hpu_tp.analysis.operands import judge_operand
from hpu_tp.analysis.rules import Judgement
from hpu_tp.tracing.recorder import Recorder, current_stack

_THE_COLLECTIVE = Access("collective", 0)


class _CaptureRecorder(Recorder):
    """It reports no deaths, which bear on the launches but never on the verdict for a live operand."""

    def __init__(self, sink: Callable[[ev.Event], None]) -> None:
        super().__init__(sink, locate=int)  # Always 0, the unknown place.
        self.emit = sink  # type: ignore[method-assign, assignment]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled during a capture, so it needs no shield from Dynamo, which takes seconds to import."""
        return False

    __torch_dispatch__ = Recorder.dispatch


class LiveAnalysis:
    """It leaves mark_step alone, so it takes some finished work for pending. That only makes it more careful."""

    def __init__(self) -> None:
        self._graph = LazyGraph(current_stack(), from_start=False)
        self._backlog: list[ev.Event] = []
        self._recorder = _CaptureRecorder(self._backlog.append)

    def close(self) -> None:
        self._recorder.close()

    def judge(self, x: torch.Tensor) -> Judgement:
        """For a break before a blocking collective on `x`. The caller must make the break if the verdict is `keep`."""
        graph = self._caught_up()
        if graph.queued or graph.staged_by is not None:
            judgement = Judgement("flushes-collective" if graph.queued else "stage-submission")
            self._recorder.emit(ev.Mark(0, 0))
            return judgement
        number = self._recorder.identify(x)
        dirty = judge_operand(graph, self._caught_up().tensors[number], _THE_COLLECTIVE, overwritten=True)
        return dirty or Judgement("clean-operand")

    def _caught_up(self) -> LazyGraph:
        """Events cost less in one go than between the ops, which push this code out of the CPU's caches."""
        handlers = self._graph.handlers
        for event in self._backlog:
            handlers[type(event)](event)
        self._backlog.clear()
        return self._graph

"""Verdicts while a step runs, for `auto`."""

from collections.abc import Callable

import torch

from hpu_tp.analysis import events as ev
from hpu_tp.analysis.lazy_graph import LazyGraph
from hpu_tp.analysis.memory import Access, access
from hpu_tp.analysis.rules import Judgement, judge_break
from hpu_tp.tracing.recorder import Recorder, current_stack

_THE_COLLECTIVE = Access("collective", 0)


class _CaptureRecorder(Recorder):
    """It reports no deaths, which bear on the launches but never on the verdict for a live operand."""

    def __init__(self, sink: Callable[[ev.Event], None]) -> None:
        super().__init__(sink, locate=lambda: 0)  # The unknown place.
        self.emit = sink  # type: ignore[method-assign, assignment]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled during a capture, so it needs no shield from Dynamo, which takes seconds to import."""
        return False

    def _needs_function_mode(self) -> bool:
        """Serving is under inference_mode, which hides no op, and is spared the cost."""
        return not torch.is_inference_mode_enabled()

    __torch_dispatch__ = Recorder.dispatch


class LiveAnalysis:
    """It leaves mark_step alone, so it takes some finished work for pending. That only makes it more careful."""

    def __init__(self) -> None:
        self._graph = LazyGraph(current_stack(), from_start=False)
        self._recorder = _CaptureRecorder(self._graph.apply)

    def close(self) -> None:
        self._recorder.close()

    def judge(self, x: torch.Tensor) -> Judgement:
        """For a break before a blocking collective on `x`. The caller must make the break if the verdict is `keep`."""
        number = self._recorder.identify(x)
        operands = [self._graph.tensors[number]]
        judgement = judge_break(self._graph, operands, operands, _THE_COLLECTIVE)
        if judgement.verdict == "keep":
            self._recorder.emit(ev.Mark(0, 0))
        return judgement

    def is_needless(self) -> bool:
        """Whether a break here would launch compute and guard nothing. If not, the caller must make it."""
        graph = self._graph
        if graph.has_work() and not graph.queued and graph.staged_by is None:
            return True
        self._recorder.emit(ev.Mark(0, 0))
        return False

    def producer(self, x: torch.Tensor) -> str:
        """What last wrote `x`. A plan's verdict holds only for the producers that it was verified on."""
        number = self._recorder.identify(x)
        writer = self._graph.tensors[number].buffer.writer
        return access(writer).what if writer else "an input"

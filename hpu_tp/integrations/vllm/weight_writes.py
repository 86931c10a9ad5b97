"""Tells when weights may have been written in place, which torch does not record, at no cost to a steady step."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from hpu_tp.integrations.vllm.hook_points import find

_ROUTINE_CALLS = ("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch", "check_health")
_CHECKS = "hpu_tp_weight_checks"


def check_after_possible_writes(runner: Any, check: Callable[[], None]) -> None:
    """Calls `check` before the first step after any unusual call to the worker, and on all ranks alike.

    An executor that is not vLLM's multiprocessing one may reach the model unseen. There, `check` comes before each step
    that finds the engine idle.
    """
    _watch_the_worker()
    # On the runner, since a worker may put one model away and load another.
    vars(runner).setdefault(_CHECKS, []).append(check)


class _Calls:
    """What the executor has asked of this process."""

    def __init__(self) -> None:
        self._are_seen = False
        self._had_unusual = False

    def listen_to(self, queue: Any) -> None:
        dequeue = queue.dequeue

        def dequeue_and_note(*args: Any, **kwargs: Any) -> Any:
            call = dequeue(*args, **kwargs)
            if call[0] not in _ROUTINE_CALLS:
                self._had_unusual = True
            return call

        queue.dequeue = dequeue_and_note
        self._are_seen = True

    def may_have_written(self, step: Any) -> bool:
        """Since the step before."""
        if not self._are_seen:
            return bool(step.scheduled_new_reqs) and not step.scheduled_cached_reqs.req_ids
        had_unusual = self._had_unusual
        self._had_unusual = False
        return had_unusual


@functools.cache
def _watch_the_worker() -> None:
    calls = _Calls()
    # The runner's own method will not do: warm-up calls it too, while the device only compiles.
    execute_model = find("vllm.v1.worker.worker_base", "WorkerWrapperBase.execute_model")

    @functools.wraps(execute_model)
    def check_and_execute(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if calls.may_have_written(scheduler_output):
            for check in getattr(worker.model_runner, _CHECKS, ()):
                check()
        return execute_model(worker, scheduler_output, *args, **kwargs)

    find("vllm.v1.worker.worker_base", "WorkerWrapperBase").execute_model = check_and_execute

    # A worker's process enters its loop once it has loaded the model.
    process_class: Any = getattr(sys.modules.get("vllm.v1.executor.multiproc_executor"), "WorkerProc", None)
    if loop := getattr(process_class, "worker_busy_loop", None):

        def listening_loop(process: Any, *args: Any, **kwargs: Any) -> Any:
            calls.listen_to(process.rpc_broadcast_mq)
            return loop(process, *args, **kwargs)

        process_class.worker_busy_loop = listening_loop

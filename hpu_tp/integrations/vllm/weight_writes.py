"""Tells when weights may have been written in place, which torch does not record, at no cost to a steady step."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from hpu_tp.integrations.vllm.hook_points import find

_CALLS_OF_A_STEP = ("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch")


class WeightWrites:
    """Calls `check` before the first step after any other call to the worker, and on all ranks alike.

    An executor that is not vLLM's multiprocessing one may reach the model unseen. There, `check` comes before each step
    that finds the engine idle.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._sees_calls = False
        self._had_other_call = False

    def install(self) -> None:
        # The runner's own method will not do: warm-up calls it too, while the device only compiles.
        wrapper = find("vllm.v1.worker.worker_base", "WorkerWrapperBase")
        execute_model = find("vllm.v1.worker.worker_base", "WorkerWrapperBase.execute_model")

        @functools.wraps(execute_model)
        def check_and_execute(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_due(scheduler_output):
                self._had_other_call = False
                self._check()
            return execute_model(worker, scheduler_output, *args, **kwargs)

        wrapper.execute_model = check_and_execute
        process = getattr(sys.modules.get("vllm.v1.executor.multiproc_executor"), "WorkerProc", None)
        if hasattr(process, "worker_busy_loop"):
            self._listen_in(process)

    def _is_due(self, scheduler_output: Any) -> bool:
        if self._sees_calls:
            return self._had_other_call
        return bool(scheduler_output.scheduled_new_reqs) and not scheduler_output.scheduled_cached_reqs.req_ids

    def _listen_in(self, process_class: Any) -> None:
        """The worker's process is still loading the model, and enters its loop afterwards."""
        loop = process_class.worker_busy_loop

        def listening_loop(process: Any, *args: Any, **kwargs: Any) -> Any:
            calls = process.rpc_broadcast_mq
            calls.dequeue = functools.partial(self._note_call, calls.dequeue)
            self._sees_calls = True
            return loop(process, *args, **kwargs)

        process_class.worker_busy_loop = listening_loop

    def _note_call(self, dequeue: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = dequeue(*args, **kwargs)
        method = call[0]
        if not (isinstance(method, str) and method in _CALLS_OF_A_STEP):
            self._had_other_call = True
        return call

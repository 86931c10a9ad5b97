"""The steps of vLLM's Gaudi workers, which know what each is for. It needs no plugin, so it sees stock vLLM too."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hpu_tp.analysis import events as ev
from hpu_tp.hooks import Interception, when_imported

_WORKERS = ("vllm_gaudi.v1.worker.hpu_worker", "vllm.v1.worker.hpu_worker")


def intercept_runner_steps(listener: Callable[[str], None]) -> AbstractContextManager[None]:
    """Calls `listener(kind)` before each step."""
    return _interception.listening(listener)


def _kind_of_batch(scheduler_output: Any) -> str:
    drafts, new = scheduler_output.scheduled_spec_decode_tokens, scheduler_output.scheduled_new_reqs
    prompts = {request.req_id for request in new}
    kinds = {
        ev.DECODE if tokens == 1 + len(drafts.get(request, ())) and request not in prompts else ev.PREFILL
        for request, tokens in scheduler_output.num_scheduled_tokens.items()
    }
    return " and ".join(sorted(kinds, reverse=True)) or ev.IDLE


# Warm-up calls the model runner directly, so it is all one step with the loading.
_KIND_OF_CALL: dict[str, Callable[..., str]] = {
    "load_model": lambda *args, **kwargs: ev.WARM_UP,
    "execute_model": _kind_of_batch,
    "execute_dummy_batch": lambda: ev.IDLE,
}


def _install() -> None:
    for name in _WORKERS:
        when_imported(name, _patch_workers)


def _patch_workers() -> None:
    for module in filter(None, map(sys.modules.get, _WORKERS)):
        for name in _KIND_OF_CALL.keys() & vars(module.HPUWorker).keys():
            _interception.patch(module.HPUWorker, name, functools.partial(_announced, _KIND_OF_CALL[name]))


def _announced(kind_of_call: Callable[..., str], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def announce_then_run(worker: Any, *args: Any, **kwargs: Any) -> Any:
        for listener in _interception.listeners:
            listener(kind_of_call(*args, **kwargs))
        return method(worker, *args, **kwargs)

    return announce_then_run


_interception: Interception[Callable[[str], None]] = Interception(_install)

"""The steps of vLLM's Gaudi workers, which know what each is for. It needs no plugin, so it sees stock vLLM too."""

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
_TELL_KIND: dict[str, Callable[..., None]] = {
    "load_model": lambda listener, *_, **__: listener(ev.WARM_UP),
    "execute_model": lambda listener, _, scheduler_output: listener(_kind_of_batch(scheduler_output)),
    "execute_dummy_batch": lambda listener, _: listener(ev.IDLE),
}


def _install() -> None:
    for name in _WORKERS:
        when_imported(name, _patch_workers)


def _patch_workers() -> None:
    for module in filter(None, map(sys.modules.get, _WORKERS)):
        for name in _TELL_KIND.keys() & vars(module.HPUWorker).keys():
            _interception.announce(module.HPUWorker, name, _TELL_KIND[name])


_interception: Interception[Callable[[str], None]] = Interception(_install)

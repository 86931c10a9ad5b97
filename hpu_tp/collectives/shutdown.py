"""Lets go of destroyed gloo groups before Python shuts down.

A gloo thread that is still freeing a collective's tensors by then aborts the process. Only freeing the group joins
its threads, and a wrapper that outlives `destroy_process_group` would prevent that.
"""

import atexit
import functools
import weakref
from typing import Protocol

import torch.distributed as dist

from hpu_tp.collectives.transport import backend_of


class Wrapper(Protocol):
    group: dist.ProcessGroup


def release_at_exit(wrapper: Wrapper) -> None:
    if "gloo" in backend_of(wrapper.group):
        _wrappers().add(wrapper)


@functools.cache
def _wrappers() -> weakref.WeakSet[Wrapper]:
    atexit.register(_release)
    return weakref.WeakSet()


def _release() -> None:
    for wrapper in list(_wrappers()):
        if not backend_of(wrapper.group):  # A later exit handler may still use an open one.
            vars(wrapper).clear()

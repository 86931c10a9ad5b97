"""The flags that can change while a program runs."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from hpu_tp.emulator.launch import GraphLaunch, run_collectives
from hpu_tp.emulator.unsupported import NotEmulatedError

_run_whole = GraphLaunch.run


def _run_without_recipe(launch: GraphLaunch) -> None:
    run_collectives(launch.collectives)


def get_pt_compile_only_mode() -> bool:
    return GraphLaunch.run is _run_without_recipe


@contextlib.contextmanager
def env_setting(name: str, value: Any) -> Iterator[None]:
    """PT_COMPILE_ONLY_MODE skips each launch's recipe, but not its collectives."""
    if name != "PT_COMPILE_ONLY_MODE":
        raise NotEmulatedError(f"changing {name} while a program runs")
    with mock.patch.object(GraphLaunch, "run", _run_without_recipe if value else _run_whole):
        yield

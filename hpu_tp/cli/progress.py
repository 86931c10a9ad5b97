"""Shows how far a long command has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_DETAILS = 10


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[..., None]]:
    """A bar on a terminal. A log gets a line for each tenth of each stage, and now and then one for a `detail`."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    logged, logged_at = ("", 0), 0.0
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Preparing", total=1)

        def show(doing: str, done: int, total: int, detail: str = "") -> None:
            nonlocal logged, logged_at
            aside = f" ({detail})" if detail else ""
            bar.update(task, description=doing + aside, completed=done, total=total)
            tenths = min(10, 10 * done // total)
            is_due = detail and time.monotonic() - logged_at > _SECONDS_BETWEEN_DETAILS
            if not console.is_terminal and (is_due or logged != (doing, tenths)):
                logged, logged_at = (doing, tenths), time.monotonic()
                print(f"[{'#' * tenths:.<10}] {doing}: {done}/{total}{aside}", file=sys.stderr, flush=True)

        yield show

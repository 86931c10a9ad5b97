"""Shows how far a long command has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal. A log gets a line for each tenth of each stage."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    logged: tuple[str, int] | None = None
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Preparing", total=1)

        def show(doing: str, done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, description=doing, completed=done, total=total)
            tenths = min(10, 10 * done // total)
            if not console.is_terminal and logged != (doing, tenths):
                logged = doing, tenths
                print(f"[{'#' * tenths:.<10}] {doing}: {done}/{total}", file=sys.stderr, flush=True)

        yield show

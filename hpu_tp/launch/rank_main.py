"""Runs the user's script in one rank. It imports no torch, since scripts set PT_HPU_* flags before they do."""

import builtins
import os
import runpy
import subprocess
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path

from hpu_tp.errors import InputError
from hpu_tp.settings import Settings
from hpu_tp.watchdog import watch as watchdog

ANY_COMMAND = "--"
RANK_VARIABLE = "_HPU_TP_RANK"
_SECONDS_TO_BE_ENDED = 30


def run_supervised(folder: Path, rank: int, program: Callable[[], None]) -> None:
    """Runs `program`, leaving in `folder` what the launcher needs to explain its end."""
    watchdog.report_to(folder, rank)
    try:
        program()
    except InputError as error:
        _leave_note(folder / f"{rank}.refusal", str(error))
        time.sleep(_SECONDS_TO_BE_ENDED)  # Leaving first would bury the message under the peers' connection errors.
        sys.exit(2)
    except Exception as error:
        _leave_note(folder / f"{rank}.error", f"{type(error).__name__}: {error}")
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _leave_note(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.rename(path)


def _run(command: list[str]) -> None:
    if command[0] == ANY_COMMAND:
        status = subprocess.call(command[1:], stdin=subprocess.DEVNULL)
        sys.exit(status if status >= 0 else 128 - status)
    if directory := Settings.from_env().trace:
        from hpu_tp.tracing.program import record_program

        record_program(directory)
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        return
    sys.argv = command
    script = Path(command[0]).absolute()
    sys.path.insert(0, str(script.resolve().parent))
    # Unlike runpy's, this module is still __main__ for the threads and exit handlers that outlive the script's body.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=str(script), __builtins__=builtins)
    exec(compile(script.read_bytes(), str(script), "exec"), vars(module))


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).resolve().parent)]
    run_supervised(Path(sys.argv[1]), int(os.environ[RANK_VARIABLE]), lambda: _run(sys.argv[2:]))

"""Runs the user's script in one rank. It imports no torch, since scripts set PT_HPU_* flags before they do."""

import os
import runpy
import sys
import traceback
from pathlib import Path

from hpu_tp.errors import InputError
from hpu_tp.settings import Settings


def main() -> None:
    folder, *command = sys.argv[1:]
    rank = int(os.environ["RANK"])
    try:
        if directory := Settings.from_env().trace:
            from hpu_tp.tracing.program import record_program

            record_program(directory)
        _run(command)
    except InputError as error:
        Path(folder, f"{rank}.refusal").write_text(str(error), encoding="utf-8", errors="replace")
        sys.exit(2)
    except Exception as error:
        summary = "".join(traceback.format_exception_only(error)).strip()
        Path(folder, f"{rank}.error").write_text(summary, encoding="utf-8", errors="replace")
        raise


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).resolve().parent))
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).resolve().parent)]
    main()
